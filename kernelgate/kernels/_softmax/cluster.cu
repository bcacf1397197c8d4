// A row for each cluster, whose warps swap their summaries through distributed shared memory.

#include "../_cuda/asynchronous.cuh"
#include "share.cuh"

constexpr int MOST_WARPS = 16 * 32;

__device__ u32 in_block(u32 rank, const void* local) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(rank));
  return address;
}

// A block's inbox for every warp's summary. The stores count themselves in on an mbarrier, because a cluster
// barrier that orders memory costs a GPU-wide fence. Reads are local, so no block has to outlive its peers.
struct Inbox {
  Summary parts[MOST_WARPS];
  u64 arrived;

  __device__ void open() {
    if (threadIdx.x == 0) {
      barrier_init(shared_address(&arrived), 1);
      asm volatile("fence.mbarrier_init.release.cluster;");
    }
    __syncwarp();
    cluster_arrive();
  }

  __device__ void exchange(int slot, int slots, int blocks, Summary own) {
    cluster_wait();  // every inbox is open; this hid behind the loads
    if (threadIdx.x == 0) barrier_expect(shared_address(&arrived), slots * sizeof(Summary));
    if (const int lane = threadIdx.x % 32; lane < blocks) {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
                   ::"r"(in_block(lane, parts + slot)), "f"(own.top), "f"(own.sum), "r"(in_block(lane, &arrived))
                   : "memory");
    }
    for (u32 done = 0; !done;) {
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;"
                   "selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(shared_address(&arrived)) : "memory");
    }
  }
};

// An SM holds only two or three blocks, and reads nothing while they all compute. So each warp also starts a later
// chunk on its way to L2. This is about a microsecond ahead; much further, and it is evicted before it is read.
__device__ void fetch_ahead(const Tensors& tensors, i64 start, int cols, int chunk, i64 elements) {
  constexpr int AHEAD = (4 << 20) / INPUTS / sizeof(Bits), WIDTH = CHUNK * PER_VECTOR;
  const int size = min(cols - chunk * WIDTH, WIDTH) & -PER_VECTOR;
  const i64 from = (start & -PER_VECTOR) + chunk * WIDTH + AHEAD;
  if (threadIdx.x % 32 || size <= 0 || from + size > elements) return;
  for (int in = 0; in < INPUTS; ++in) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 ::"l"(__cvta_generic_to_global(tensors.in[in] + from)), "r"(size * (int)sizeof(Bits)));
  }
}

extern "C" __global__ void __maxnreg__(REGISTERS) KERNEL(const Tensors tensors, i64 rows, int cols) {
  __shared__ Inbox inbox;
  u32 row, rank, blocks;
  asm("mov.u32 %0, %%clusterid.x; mov.u32 %1, %%cluster_ctarank; mov.u32 %2, %%cluster_nctarank;"
      : "=r"(row), "=r"(rank), "=r"(blocks));
  // Dealt out in turn, so that no block is left with only the empty chunks past the row's end.
  const int chunk = threadIdx.x / 32 * blocks + rank, chunks = blockDim.x / 32 * blocks;
  inbox.open();
  Share share(tensors, Span((i64)row * cols, cols), chunk, chunks);
  fetch_ahead(tensors, (i64)row * cols, cols, chunk, rows * cols);
  inbox.exchange(chunk, chunks, blocks, share.summary());
  share.write(merged(inbox.parts, chunks));
}
