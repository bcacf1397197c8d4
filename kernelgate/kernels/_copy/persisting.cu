// Asks L2 to hold on to the input's first `kept` vectors. A policy on the loads does what an access policy window
// does, without the launch attribute that costs the host more time than L2 saves.

#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    copy_persisting(const uint4* __restrict__ x, uint4* __restrict__ out, i64 halves, i64 kept) {
  i64 at = first_item();
  if (at < halves / HALVES_PER_VECTOR) {
    uint4 held;
    if (at < kept) {
      u64 policy;
      asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
      asm volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(held.x), "=r"(held.y), "=r"(held.z), "=r"(held.w)
                   : "l"(x + at), "l"(policy));
    } else {
      held = x[at];
    }
    out[at] = held;
  }
  copy_tail(x, out, halves);
}
