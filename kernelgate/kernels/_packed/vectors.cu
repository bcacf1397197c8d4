// Through registers. Defines: SPLIT; THREADS; LOADS, for each thread; UNIT, the type that is loaded;
// HALVES, if that is a 32-bit word though a run may start in the middle of one; OWN_SEGMENTS, if no
// table of edges is given.

#include "runs.cuh"

using Unit = UNIT;
constexpr int STEP = 32 * sizeof(Unit), WARP_BYTES = LOADS * STEP;

// The warp's words, each made of two neighbours' halves so that it lands whole.
__device__ inline void store_shifted(char* to, const u32 (&held)[LOADS]) {
  int lane = threadIdx.x % 32;
  if (lane == 0) *(Half*)to = held[0];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    u32 next = __shfl_sync(~0u, lane == 0 ? held[(i + 1) % LOADS] : held[i], lane + 1);
    if (i < LOADS - 1 || lane < 31) *(u32*)(to + i * STEP + 2) = __funnelshift_r(held[i], next, 16);
  }
  if (lane == 31) *(Half*)(to + (LOADS - 1) * STEP + 2) = held[LOADS - 1] >> 16;
}

extern "C" __global__ void __launch_bounds__(THREADS) packed_vectors(const __grid_constant__ Problem problem) {
  Tile<SPLIT, THREADS / 32 * WARP_BYTES> tile(problem);
  i64 begin = tile.begin + threadIdx.x / 32 * WARP_BYTES, first = begin + threadIdx.x % 32 * sizeof(Unit);
  int left = tile.end - first;
  const char* from = tile.source + first;
#if OWN_SEGMENTS
  OwnLengths lengths(problem);
#endif
  Unit held[LOADS] = {};
  bool has_source = SPLIT || tile.source;
  if (has_source && begin + WARP_BYTES <= tile.end) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) held[i] = *(const Unit*)(from + i * STEP);
  } else if (has_source) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      if (i * STEP + int(sizeof(Unit)) <= left) held[i] = *(const Unit*)(from + i * STEP);
#if HALVES
      else if (i * STEP < left) held[i] = *(const Half*)(from + i * STEP);
#endif
    }
  }

  // One warp searches: each step reads 32 cache lines, which takes L1 longer than a warp's share of the copy does.
  __shared__ int first_run;
#if OWN_SEGMENTS
  lengths.make_edges(problem);
#else
  await_edges();
#endif
  if (threadIdx.x < 32) {
    int run = tile.find(tile.begin);
    if (threadIdx.x == 0) first_run = run;
  }
  __syncthreads();
  int run = tile.find_from(first_run, begin);
  i64 run_end = tile.start(run + 1);
  char* to = tile.target(run) + first;
  if (begin + WARP_BYTES <= run_end) {
#if HALVES
    if (u64(to) % 4) return store_shifted(to, held);
#endif
#pragma unroll
    for (int i = 0; i < LOADS; ++i) *(Unit*)(to + i * STEP) = held[i];
    return;
  }

  int run_left = min(run_end - first, i64(WARP_BYTES));
  auto place = [&](int offset, auto value) {
    if (offset >= left) return;
    if (offset >= run_left) {
      run = tile.find_from(run + 1, first + offset);
      run_left = min(tile.start(run + 1) - first, i64(WARP_BYTES));
      to = tile.target(run) + first;
    }
    *(decltype(value)*)(to + offset) = value;
  };
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
#if HALVES
    place(i * STEP, Half(held[i])), place(i * STEP + 2, Half(held[i] >> 16));
#else
    place(i * STEP, held[i]);
#endif
  }
}
