// A persistent, warp-specialised matmul for Hopper. One warp loads tiles with TMA, and a warpgroup for each 64 rows
// multiplies them. The blocks of a cluster take neighbouring tiles, and each loads a part of what they have in common.
//
// wgmma.py defines TILE_M, TILE_N, CLUSTER_M, CLUSTER_N, STAGES, the types, and these:
//   A_ACROSS, B_ACROSS  the operand is contiguous along M or N, and not along K
//   STAGED              the output goes through shared memory and TMA
//   SPLIT               some tiles are Stream-K's

#include "hopper.cuh"

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int WARPS = TILE_M / 16;  // that multiply
constexpr int THREADS = 32 * WARPS + 128;
constexpr int LINE = 128;  // bytes: the swizzle's width, and one step along K
constexpr int STEP = EIGHT_BIT ? LINE : LINE / 2;
constexpr int PANEL = 64 * LINE;
constexpr int STAGE = (TILE_M + TILE_N) * LINE;
constexpr int STRIPS = TILE_N / 64, STRIP = 16 * LINE;  // a warp stores 16 rows × 64 columns at a time
constexpr int STAGING = STAGES * STAGE, BARRIERS = STAGING + STAGED * WARPS * 2 * STRIP;
constexpr int QUADS = TILE_M * TILE_N / 4;
// Such a tile's sums need the registers that the loading warpgroup can spare.
constexpr bool CROWDED = TILE_M == 128 && TILE_N >= 192;

// TMA is several times slower at filling in zeros than at loading. So the box that holds a matrix's edge has a map of
// its own, and what lies beyond isn't loaded at all: stale data there reaches only sums that are never stored.
struct Operand {
  TensorMap inside, edge;
};

struct Problem {
  int m, n, steps;
  int tiles_m, tiles_n, group;  // a "tile" in the schedule is a whole cluster's
  int whole, split, sharers;    // as in plan.py
  int paired, a_once, b_once, admits;
  char* elements;
  float4* partials;
  long long row_stride, col_stride;
  Operand a, b;
  TensorMap out;
};

struct Corner {
  int row, col;
};

// Tiles are taken in bands of `group` rows, back and forth, so that a wave is compact and finds its operands in L2.
__device__ inline Corner corner(const Problem& p, u32 tile, int rank) {
  const u32 band = tile / (p.group * p.tiles_n), within = tile % (p.group * p.tiles_n);
  const u32 height = min(p.tiles_m - band * p.group, p.group);
  const int row = band * p.group + within % height, col = band % 2 ? p.tiles_n - 1 - within / height : within / height;
  return {(row * CLUSTER_M + rank % CLUSTER_M) * TILE_M, (col * CLUSTER_N + rank / CLUSTER_M) * TILE_N};
}

// A worker's pieces of work, of which it has at least one.
class Schedule {
  const Problem& p;
  const int rank = blockIdx.x % CLUSTER, worker = blockIdx.x / CLUSTER;
  int tile = worker, step = 0, end = 0;

 public:
  // The current piece: `steps` from `first` on. The sums of a split tile go to a slot, which no other piece has.
  Corner at;
  int first, steps, slot;

  __device__ Schedule(const Problem& p) : p(p) {
    if (SPLIT && worker < p.sharers) {
      const u64 total = p.split * p.steps;
      step = worker * total / p.sharers, end = (worker + 1) * total / p.sharers;
    }
    next();
  }

  __device__ bool next() {
    int taken = tile;
    if (tile < p.whole) {
      first = 0, steps = p.steps, slot = -1;
      tile += gridDim.x / CLUSTER;
    } else if (SPLIT && step < end) {
      const int index = u32(step) / p.steps;
      taken = p.whole + index, first = step - index * p.steps, slot = worker + index;
      steps = min(p.steps - first, end - step);
      step += steps;
    } else {
      return false;
    }
    at = corner(p, taken, rank);
    return true;
  }
};

// A place in the ring of stages. A stage is `full` once it is loaded, and `free` once the whole cluster has read it.
struct Ring {
  u32 base, index = 0, parity = 0;

  __device__ u32 data() const { return base + index * STAGE; }
  __device__ u32 full() const { return base + BARRIERS + 8 * index; }
  __device__ u32 free() const { return full() + 8 * STAGES; }
  __device__ void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
};

__device__ inline u32 pack(float low, float high) {
  u32 both = 0;
#if OUT_BYTES == 2
  asm("cvt.rn." TEXT(OUT_TYPE) "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
#endif
  return both;
}

// The sums that a lane has in an 8-column block: two neighbours in one row, and the two 8 rows below.
__device__ inline void store_quad(const Problem& p, int row, int col, float4 quad) {
#pragma unroll
  for (int below = 0; below < 16; below += 8) {
    if (row + below >= p.m || col >= p.n) return;
    const float2 two = below ? float2{quad.z, quad.w} : float2{quad.x, quad.y};
    char* at = p.elements + ((row + below) * p.row_stride + col * p.col_stride) * OUT_BYTES;
    const u32 both = pack(two.x, two.y);
    if (p.paired) {
      if (OUT_BYTES == 2) *(u32*)at = both;
      else *(float2*)at = two;
    } else if (OUT_BYTES == 2) {
      *(short*)at = both;
      if (col + 1 < p.n) ((short*)at)[p.col_stride] = both >> 16;
    } else {
      *(float*)at = two.x;
      if (col + 1 < p.n) ((float*)at)[p.col_stride] = two.y;
    }
  }
}

// An operand's tile, of which each of the SHARERS that need it loads a part for all.
template <int EXTENT, int SHARERS, bool ACROSS>
struct Loader {
  static constexpr int LINES = (ACROSS ? 64 : EXTENT) / SHARERS, BOX = ACROSS ? 64 : LINES;
  const Operand& maps;
  const int size, part;
  const unsigned short blocks;
  const bool once;

  static __device__ void prepare(const Operand& maps, int size) {
    prefetch(maps.inside);
    if (size % BOX) prefetch(maps.edge);
  }

  __device__ int bytes(int start) const {
    const int inside = max(0, min(size - start, EXTENT));
    return (ACROSS ? (inside + 7) / 8 * 8 : inside) * LINE;
  }

  __device__ void load(u32 to, int start, int k, u32 full) const {
#pragma unroll
    for (int panel = 0; panel < (ACROSS ? EXTENT / 64 : 1); ++panel) {
      const int from = start + BOX * (ACROSS ? panel : part);
      if (from >= size) return;
      const TensorMap& map = size - from < BOX ? maps.edge : maps.inside;
      const u32 at = to + panel * PANEL + part * LINES * LINE;
      const int inner = ACROSS ? from : k, outer = ACROSS ? k + part * LINES : from;
      if (SHARERS > 1) share_box(at, map, inner, outer, full, once, blocks);
      else load_box(at, map, inner, outer, full, once);
    }
  }
};

using LoaderA = Loader<TILE_M, CLUSTER_N, A_ACROSS>;
using LoaderB = Loader<TILE_N, CLUSTER_M, B_ACROSS>;

__device__ inline void load(const Problem& p, Schedule work, Ring ring) {
  const int down = blockIdx.x % CLUSTER_M, along = blockIdx.x % CLUSTER / CLUSTER_M;
  const unsigned short same_rows = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_M) - 1) << down;
  const unsigned short same_cols = ((1 << CLUSTER_M) - 1) << along * CLUSTER_M;
  const LoaderA a{p.a, p.m, along, same_rows, p.a_once != 0};
  const LoaderB b{p.b, p.n, down, same_cols, p.b_once != 0};
  do {
    const int bytes = a.bytes(work.at.row) + b.bytes(work.at.col);
#pragma unroll 1
    for (int step = work.first; step < work.first + work.steps; ++step, ring.advance()) {
      barrier_wait(ring.free(), ring.parity ^ 1);
      barrier_expect(ring.full(), bytes);
      a.load(ring.data(), work.at.row, step * STEP, ring.full());
      b.load(ring.data() + TILE_M * LINE, work.at.col, step * STEP, ring.full());
    }
  } while (work.next());
  // The block must outlive the other blocks' arrivals at its barriers.
#pragma unroll 1
  for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, ring.advance()) barrier_wait(ring.free(), ring.parity ^ 1);
}

// A warp's 16 rows of a finished tile, rounded and kept in registers. They leave a strip at a time during the next
// tile's first steps, so the tensor cores don't wait for the output.
class Outbox {
  const Problem& p;
  const u32 buffers;
  u32 held[TILE_N / 4], turn = 0;
  int next = STRIPS;
  Corner at;

 public:
  __device__ Outbox(const Problem& p, u32 buffers) : p(p), buffers(buffers) {}

  __device__ void take(const float (&sums)[TILE_N / 2], Corner where) {
#pragma unroll
    for (int i = 0; i < TILE_N / 4; ++i) held[i] = pack(sums[2 * i], sums[2 * i + 1]);
    at = where, next = 0;
  }

  __device__ void send_one() {
    if (next == STRIPS) return;
    const u32 buffer = buffers + (turn ^= STRIP), line = threadIdx.x % 16, half = threadIdx.x % 32 / 16;
    await_stores<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * STRIPS; ++i) {  // with `next` as an index, `held` would move to local memory
      store_matrices(buffer + line * LINE + 16 * ((i % 4 * 2 + half) ^ line % 8), held + 4 * i, i / 4 == next);
    }
    show_to_tma();
    __syncwarp();
    if (elected()) store_box(p.out, at.col + 64 * next, at.row, buffer);
    ++next;
  }

  __device__ void send_all() {
#if EIGHT_BIT
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) send_one();
#else
#pragma unroll 1
    while (next < STRIPS) send_one();
#endif
  }
};

__device__ inline void release(u32 free) {
  const u32 lane = threadIdx.x % 32;
  if (CLUSTER == 1 && lane == 0) barrier_arrive(free);
  if (CLUSTER > 1 && lane < CLUSTER) barrier_arrive(free, lane);
}

template <int COUNT>
__device__ inline void start_step(float (&sums)[COUNT], u32 a, u32 b, bool add) {
  const u64 left = descriptor(a), right = descriptor(b);
  constexpr int A_PITCH = A_ACROSS ? 16 * LINE : 32, B_PITCH = B_ACROSS ? 16 * LINE : 32;
  products_begin();
#pragma unroll
  for (int i = 0; i < 4; ++i) product(sums, left + i * A_PITCH / 16, right + i * B_PITCH / 16, add || i > 0);
  products_commit();
}

#if EIGHT_BIT
// wgmma keeps only about 14 bits of an FP8 sum, so its products are added to the fp32 sums here: after each step, or
// after two where rounding the output hides the difference.
__device__ inline void accumulate(float (&sums)[TILE_N / 2], Ring& ring, u32 rows, int steps, Outbox&) {
  float fresh[TILE_N / 2];
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    start_step(fresh, ring.data() + rows, ring.data() + TILE_M * LINE, false);
    if (OUT_BYTES == 2 && step + 1 < steps) {
      const u32 previous = ring.free();
      ++step, ring.advance();
      barrier_wait(ring.full(), ring.parity);
      start_step(fresh, ring.data() + rows, ring.data() + TILE_M * LINE, true);
      await_products<1>();
      release(previous);
    }
    await_products<0>();
    settle(fresh);
    release(ring.free());
#pragma unroll
    for (int i = 0; i < TILE_N / 2; ++i) sums[i] += fresh[i];
  }
}
#else
__device__ inline void accumulate(float (&sums)[TILE_N / 2], Ring& ring, u32 rows, int steps, Outbox& outbox) {
  u32 previous = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    start_step(sums, ring.data() + rows, ring.data() + TILE_M * LINE, step > 0);
    await_products<1>();
    if (step > 0) release(previous);
    previous = ring.free();
    if (STAGED) outbox.send_one();
  }
  if (STAGED) outbox.send_all();
  await_products<0>();
  settle(sums);
  release(previous);
}
#endif

__device__ inline void multiply(const Problem& p, Schedule work, Ring ring, int warp) {
  const int lane = threadIdx.x % 32;
  Outbox outbox(p, ring.base + STAGING + warp * 2 * STRIP);
  float sums[TILE_N / 2];
  do {
    const Corner at{work.at.row + 16 * warp, work.at.col};
    accumulate(sums, ring, warp / 4 * PANEL, work.steps, outbox);
    if (at.row >= p.m || at.col >= p.n) continue;
    if (SPLIT && work.slot >= 0) {
      float4* to = p.partials + (work.slot * CLUSTER + blockIdx.x % CLUSTER) * QUADS + warp * (QUADS / WARPS) + lane;
#pragma unroll
      for (int i = 0; i < TILE_N / 2; i += 4) __stcg(to + 8 * i, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    } else if (STAGED) {
      outbox.take(sums, at);
      if (EIGHT_BIT) outbox.send_all();  // its registers are needed for the next step's products
    } else {
#pragma unroll
      for (int i = 0; i < TILE_N / 2; i += 4) {
        const float4 quad{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        store_quad(p, at.row + lane / 4, at.col + 2 * i + lane % 4 * 2, quad);
      }
    }
  } while (work.next());
  if (STAGED) outbox.send_all(), await_stores<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) matmul_wgmma(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{u32(__cvta_generic_to_shared(shared))};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp == WARPS && elected()) LoaderA::prepare(p.a, p.m), LoaderB::prepare(p.b, p.n);
  if (threadIdx.x < STAGES) {
    const Ring stage{ring.base, threadIdx.x};
    barrier_init(stage.full(), 1);
    barrier_init(stage.free(), WARPS * CLUSTER);
    if (CLUSTER > 1) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  if (CLUSTER > 1) cluster_arrive();
  const Schedule work(p);
  asm volatile("" ::"r"(work.at.row), "r"(work.at.col));  // worked out while the blocks meet, and not after
  if (CLUSTER > 1) cluster_wait();
  else __syncthreads();
  await_earlier_kernels();
  if (p.admits) admit_later_kernels();

  if (warp >= WARPS) {
    if constexpr (CROWDED) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == WARPS && elected()) load(p, work, ring);
  } else {
    if constexpr (CROWDED) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    if (STAGED && warp == 0 && elected()) prefetch(p.out);
    multiply(p, work, ring, warp);
  }
}

#if SPLIT
// Adds up each split tile's pieces, in the order of K. A thread has one quad.
extern "C" __global__ void __launch_bounds__(128, 8) matmul_fix_up(const __grid_constant__ Problem p) {
  constexpr int BATCH = 12;  // loads in flight
  const u32 thread = blockIdx.x * 128 + threadIdx.x, quad = thread % QUADS, lane = thread % 32;
  const u32 rank = thread / QUADS % CLUSTER, index = thread / QUADS / CLUSTER;
  const Corner at = corner(p, p.whole + index, rank);
  const int row = at.row + quad / (QUADS / WARPS) * 16 + lane / 4;
  const int col = at.col + quad % (QUADS / WARPS) / 32 * 8 + lane % 4 * 2;
  const auto slot_of = [&](u64 step) { return int(((step + 1) * p.sharers - 1) / (p.split * p.steps) + index); };
  const int first = slot_of(index * p.steps), last = slot_of((index + 1) * p.steps - 1);
  if (row >= p.m || col >= p.n) return;
  await_earlier_kernels();
  admit_later_kernels();

  float4 sum = {};
  for (int slot = first; slot <= last; slot += BATCH) {
    float4 parts[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (slot + i <= last) parts[i] = __ldcg(p.partials + ((slot + i) * CLUSTER + rank) * QUADS + quad);
    }
#pragma unroll
    for (const float4& part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  store_quad(p, row, col, sum);
}
#endif
