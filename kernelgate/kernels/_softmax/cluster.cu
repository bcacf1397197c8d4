// Softmax of rows too wide for one block. A cluster of BLOCKS blocks holds a row in registers, and its warps swap
// their (max, sum) pairs through distributed shared memory, so each element is read once and written once.
//
// The host defines ELEMENT, BLOCKS, THREADS, VECTORS (16-byte loads a thread), RAGGED (rows needn't start on a
// cache line) and RESIDENT (blocks to fit on an SM). It includes no header, so it needs nothing beyond NVRTC.

#include "../_cuda/basics.cuh"
#include "../_cuda/elements.cuh"

#define INFINITY __int_as_float(0x7f800000)

using Bits = ELEMENT::Bits;
constexpr int PER_WORD = ELEMENT::PER_WORD;
constexpr int PER_VECTOR = 4 * PER_WORD;
constexpr int WARPS = THREADS / 32;
constexpr int LINE = 128;  // bytes

union Vector {
  uint4 whole;
  unsigned words[4];
};

// e^(value - top). Subtracting first keeps it exact near the top, and finite for masks such as -3e38.
__device__ float weight(float value, float top) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"((value - top) * 1.4426950408889634f));
  return result;
}

__device__ unsigned in_block(unsigned rank, const void* local) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(rank));
  return address;
}

// A block's inbox for every warp's (max, sum). The stores count themselves in on an mbarrier, because a cluster
// barrier that orders memory costs a GPU-wide fence. Reads are local, so no block has to outlive its peers.
struct Inbox {
  float2 pairs[BLOCKS * WARPS];
  unsigned long long arrived;

  __device__ void open() {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
                   "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                   "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&arrived)), "n"(sizeof(pairs)));
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;");
  }

  __device__ void exchange(int slot, int lane, float top, float sum) {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // every inbox is open; this hid behind the loads
    if (lane < BLOCKS) {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
                   ::"r"(in_block(lane, pairs + slot)), "f"(top), "f"(sum), "r"(in_block(lane, &arrived)) : "memory");
    }
    for (unsigned done = 0; !done;) {
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;"
                   "selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(shared_address(&arrived)) : "memory");
    }
  }
};

// Written out, since the compiler splits the store in four when it can't prove a ragged row's alignment.
__device__ void store(Bits* to, uint4 value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(__cvta_generic_to_global(to)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    softmax_cluster(const Bits* __restrict__ x, Bits* __restrict__ out, int cols) {
  __shared__ Inbox inbox;
  const int rank = blockIdx.x % BLOCKS, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  inbox.open();

  // Vectors are counted from the start of the row's first cache line, so that a warp's access covers whole lines.
  // The row is [begin, end) from there.
  const long long start = (long long)(blockIdx.x / BLOCKS) * cols;
  const int begin = RAGGED ? start % (LINE / sizeof(Bits)) : 0, end = begin + cols;
  x += start - begin;
  out += start - begin;
  const int first = (rank * VECTORS * THREADS + threadIdx.x) * PER_VECTOR;
  auto position = [&](int v) { return first + v * THREADS * PER_VECTOR; };
  auto is_whole = [&](int v) { return position(v) >= begin && position(v) + PER_VECTOR <= end; };

  constexpr unsigned EMPTY = ELEMENT::MINUS_INFINITY;
  Vector held[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    held[v].whole = {EMPTY, EMPTY, EMPTY, EMPTY};
    if (is_whole(v)) held[v].whole = *reinterpret_cast<const uint4*>(x + position(v));
  }

  // The few elements before the row's first whole vector and after its last go one to a thread.
  const int edge = threadIdx.x < PER_VECTOR ? begin : end;
  const int loose = edge / PER_VECTOR * PER_VECTOR + threadIdx.x % PER_VECTOR;
  const bool has_loose =
      RAGGED && rank == 0 && threadIdx.x < 2 * PER_VECTOR && edge % PER_VECTOR && loose >= begin && loose < end;
  float loose_value[PER_WORD];
  ELEMENT::unpack(has_loose ? x[loose] : EMPTY, loose_value);

  unsigned largest = EMPTY;
#pragma unroll
  for (int w = 0; w < 4 * VECTORS; ++w) largest = ELEMENT::larger(largest, held[w / 4].words[w % 4]);
  float values[PER_WORD];
  ELEMENT::unpack(largest, values);
  const float warp_top = warp_max(fmaxf(fmaxf(values[0], values[PER_WORD - 1]), loose_value[0]));

  // A warp that saw only -inf must add 0 to the sum, not the NaN of -inf - -inf.
  const float shift = warp_top == -INFINITY ? 0 : warp_top;
  float sum = RAGGED ? weight(loose_value[0], shift) : 0;
#pragma unroll
  for (int w = 0; w < 4 * VECTORS; ++w) {
    ELEMENT::unpack(held[w / 4].words[w % 4], values);
    for (int i = 0; i < PER_WORD; ++i) sum += weight(values[i], shift);
  }
  sum = warp_sum(sum);
  inbox.exchange(rank * WARPS + warp, lane, warp_top, sum);

  float top = -INFINITY, total = 0;
  for (int i = lane; i < BLOCKS * WARPS; i += 32) top = fmaxf(top, inbox.pairs[i].x);
  top = warp_max(top);
  for (int i = lane; i < BLOCKS * WARPS; i += 32) total += inbox.pairs[i].y * weight(inbox.pairs[i].x, top);
  const float scale = 1 / warp_sum(total);

  // The weights are worked out again: keeping them as floats would halve the bytes that an SM has in flight.
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    for (int w = 0; w < 4; ++w) {
      asm volatile("" : "+r"(held[v].words[w]));  // or the compiler keeps the unpacked floats after all
      ELEMENT::unpack(held[v].words[w], values);
      for (int i = 0; i < PER_WORD; ++i) values[i] = weight(values[i], top) * scale;
      held[v].words[w] = ELEMENT::pack(values);
    }
    if (is_whole(v)) store(out + position(v), held[v].whole);
  }
  if (has_loose) {
    loose_value[0] = weight(loose_value[0], top) * scale;
    out[loose] = ELEMENT::pack(loose_value);
  }
}
