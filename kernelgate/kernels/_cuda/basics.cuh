// What every kernel may use, on any GPU.

using Half = unsigned short;  // 16 bits of any type
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

__device__ inline u32 shared_address(const void* local) { return __cvta_generic_to_shared(local); }

// Among COUNT neighbouring lanes, each of which gets the answer.
template <int COUNT>
__device__ inline float max_of_lanes(float value) {
  for (int step = COUNT / 2; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

template <int COUNT>
__device__ inline float sum_of_lanes(float value) {
  for (int step = COUNT / 2; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}
