// TMA brings a block's share into shared memory and takes it out again. No byte of it passes through a register.

#include "../_cuda/asynchronous.cuh"
#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    copy_bulk(const uint4* __restrict__ x, uint4* __restrict__ out, i64 halves) {
  __shared__ alignas(128) uint4 share[THREADS * EACH];
  __shared__ u64 arrival;
  i64 at = first_item();
  int bytes = sizeof(uint4) * min(halves / HALVES_PER_VECTOR - at, i64(THREADS * EACH));
  if (threadIdx.x == 0 && bytes > 0) {
    u32 barrier = shared_address(&arrival);
    barrier_init(barrier, 1);
    show_to_tma();
    barrier_expect(barrier, bytes);
    load_bulk(shared_address(share), x + at, bytes, barrier, cache_policy(false));
    barrier_wait(barrier, 0);
    store_bulk(out + at, shared_address(share), bytes, cache_policy(false));
    await_stores<0>();
  }
  copy_tail(x, out, halves);
}
