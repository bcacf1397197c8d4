// From a misaligned address: each vector is cut out of two aligned ones. Neighbours share these through L1.

#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    copy_shifted(const Half* __restrict__ x, Half* __restrict__ out, i64 halves) {
  u32 shift = u64(x) / sizeof(Half) % HALVES_PER_VECTOR;
  i64 at = first_item() * HALVES_PER_VECTOR, from = at - shift;
  if (from < 0 || from + 2 * HALVES_PER_VECTOR > halves) {  // a vector would stick out of the input
#pragma unroll 1
    for (i64 i = at; i < min(at + HALVES_PER_VECTOR, halves); ++i) out[i] = x[i];
    return;
  }
  uint4 low = reinterpret_cast<const uint4*>(x + from)[0], high = reinterpret_cast<const uint4*>(x + from)[1];
  u32 words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  // A bit of the shift at a time, since an index that isn't constant would move the words out of the registers.
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = shift & 4 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = shift & 2 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], shift % 2 * 16);
  *reinterpret_cast<uint4*>(out + at) = {words[0], words[1], words[2], words[3]};
}
