// cp.async keeps STAGES of a thread's EACH vectors in flight. Each reads only its own, so there is no barrier.

#include "../_cuda/asynchronous.cuh"
#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    copy_pipelined(const uint4* __restrict__ x, uint4* __restrict__ out, i64 halves) {
  __shared__ uint4 stages[STAGES][THREADS];
  i64 at = first_item(), count = u64(halves) / HALVES_PER_VECTOR;
#pragma unroll
  for (int i = 1 - STAGES; i < EACH; ++i) {
    if (int ahead = i + STAGES - 1; ahead < EACH && at + ahead * THREADS < count) {
      load_async(shared_address(&stages[ahead % STAGES][threadIdx.x]), x + at + ahead * THREADS);
    }
    commit_loads();  // even if empty, so that the same number of groups is always ahead
    if (i < 0) continue;
    await_loads<STAGES - 1>();
    if (at + i * THREADS < count) out[at + i * THREADS] = stages[i % STAGES][threadIdx.x];
  }
  copy_tail(x, out, halves);
}
