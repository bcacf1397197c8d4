// Through registers. Defines: SPLIT; THREADS; LOADS, for each thread; UNIT, the type that is moved.

#include "runs.cuh"

#ifndef SEARCH
#define SEARCH 1
#endif
#ifndef HINT
#define HINT 0
#endif
using Unit = UNIT;
constexpr int STEP = 32 * sizeof(Unit), WARP_BYTES = LOADS * STEP;

__device__ inline Unit load(const char* from) {
  if (HINT & 1) return __ldcs((const Unit*)from);
  if (HINT & 4) return __ldcg((const Unit*)from);
  return *(const Unit*)from;
}
__device__ inline void store(char* to, Unit value) {
  if (HINT & 2) __stcs((Unit*)to, value);
  else if (HINT & 8) __stcg((Unit*)to, value);
  else *(Unit*)to = value;
}

extern "C" __global__ void __launch_bounds__(THREADS) packed_vectors(const __grid_constant__ Problem problem) {
  Tile<SPLIT, THREADS / 32 * WARP_BYTES> tile(problem);
  i64 begin = tile.begin + threadIdx.x / 32 * WARP_BYTES, first = begin + threadIdx.x % 32 * sizeof(Unit);
  int left = tile.end - first;
  Unit held[LOADS] = {};
#pragma unroll
  for (int i = 0; i < LOADS; ++i)
    if ((SPLIT || tile.source) && i * STEP < left) held[i] = load(tile.source + first + i * STEP);

  await_edges();
#if SEARCH == 0
  int run = 0;
#pragma unroll 1
  for (int step = 1 << (31 - __clz(tile.runs)); step; step /= 2)
    if (run + step < tile.runs && tile.start(run + step) <= begin) run += step;
#elif SEARCH == 1
  int run = tile.find(begin);
#else
  __shared__ int found;
  if (threadIdx.x < 32) {
    int run = tile.find(begin);
    if (threadIdx.x == 0) found = run;
  }
  __syncthreads();
  int run = tile.find_from(found, begin);
#endif
  i64 run_end = tile.start(run + 1);
  char* to = tile.target(run) + first;
  if (begin + WARP_BYTES <= run_end) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) store(to + i * STEP, held[i]);
    return;
  }
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    if (i * STEP >= left) return;
    if (first + i * STEP >= run_end) {
      run = tile.find_from(run + 1, first + i * STEP);
      run_end = tile.start(run + 1);
      to = tile.target(run) + first;
    }
    store(to + i * STEP, held[i]);
  }
}
