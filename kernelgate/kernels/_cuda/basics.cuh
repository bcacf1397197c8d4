// What every kernel may use, on any GPU.

using Half = unsigned short;  // 16 bits of any type
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

__device__ inline u32 shared_address(const void* local) { return __cvta_generic_to_shared(local); }

// A kernel may be launched before the one ahead of it has ended, so this comes before any access to memory.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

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
