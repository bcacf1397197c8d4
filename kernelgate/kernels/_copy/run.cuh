// What the copies share. Each takes a run of `halves` 16-bit units, whatever the dtype, and the output is aligned.
// Needs THREADS and EACH.

#include "../_cuda/basics.cuh"

constexpr int HALVES_PER_VECTOR = 8;

// This thread's first item, where a block takes EACH for every thread.
__device__ inline i64 first_item() {
  return i64(blockIdx.x) * THREADS * EACH + threadIdx.x;
}

// What is left after the last whole vector.
__device__ inline void copy_tail(const void* x, void* out, i64 halves) {
  if (blockIdx.x != 0) return;
  i64 at = halves - halves % HALVES_PER_VECTOR + threadIdx.x;
  if (at < halves) static_cast<Half*>(out)[at] = static_cast<const Half*>(x)[at];
}
