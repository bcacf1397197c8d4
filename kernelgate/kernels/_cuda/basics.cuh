// What every kernel may use, on any GPU.

using u32 = unsigned;
using u64 = unsigned long long;

__device__ inline u32 shared_address(const void* local) { return __cvta_generic_to_shared(local); }

__device__ inline float warp_max(float value) {
  for (int step = 16; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

__device__ inline float warp_sum(float value) {
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}
