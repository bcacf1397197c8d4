// Through registers. Each thread has EACH items of the type ITEM in flight.

#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    copy_direct(const ITEM* __restrict__ x, ITEM* __restrict__ out, i64 halves) {
  i64 at = first_item(), count = u64(halves) / (sizeof(ITEM) / sizeof(Half));
  ITEM held[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    if (at + i * THREADS < count) held[i] = x[at + i * THREADS];
  }
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    if (at + i * THREADS < count) out[at + i * THREADS] = held[i];
  }
  if (sizeof(ITEM) == sizeof(uint4)) copy_tail(x, out, halves);
}
