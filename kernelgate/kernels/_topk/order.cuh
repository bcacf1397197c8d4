// The order of the result: larger values first, any NaN above all numbers, and equal values by their index.
// No two elements of a row tie in it, so every kernel gives the same answer, however its threads are scheduled.

#include "../_cuda/elements.cuh"

constexpr u32 EMPTY = ELEMENT::MINUS_INFINITY;  // stands past a row's end, where its index loses every tie

// Unlike fmaxf, it keeps a NaN.
__device__ inline float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// An integer that compares as the value does. The sum turns -0 into 0, and every NaN into 0x7fffffff.
__device__ inline u32 key_of(float value) {
  const int bits = __float_as_int(__fadd_rn(value, 0.0f));
  return bits ^ (bits >> 31 | 0x80000000);
}

__device__ inline float value_of_key(u32 key) { return __uint_as_float(key ^ (int(~key) >> 31 | 0x80000000)); }

// An element's place in the order, as one integer.
__device__ inline u64 entry_of(u32 key, u32 index) { return u64(key) << 32 | ~index; }
__device__ inline u32 key_in(u64 entry) { return entry >> 32; }
__device__ inline u32 index_in(u64 entry) { return ~u32(entry); }

// Written out, since the compiler makes the sum a copy and a select.
__device__ inline void count_if_larger(u32& count, u64 other, u64 entry) {
  asm("{.reg .pred p; setp.gt.u64 p, %1, %2; @p add.u32 %0, %0, 1;}" : "+r"(count) : "l"(other), "l"(entry));
}

struct Row {
  const Bits* __restrict__ data;
  u32 cols;

  __device__ u32 bits(u32 index) const { return index < cols ? __ldg(data + index) : Bits(EMPTY); }
  __device__ u64 entry(u32 index) const { return entry_of(key_of(as_float(bits(index))), index); }

  // How many elements lie between the last 16-byte boundary and the row's start.
  __device__ u32 skew() const { return u64(data) % 16 / sizeof(Bits); }
};

// A bitonic sort of one key from each of WIDTH neighbouring lanes. The first lane gets the largest.
template <int WIDTH>
__device__ inline u32 sort_lanes(u32 key) {
#pragma unroll
  for (int size = 2; size <= WIDTH; size *= 2) {
#pragma unroll
    for (int step = size / 2; step; step /= 2) {
      const u32 other = __shfl_xor_sync(~0u, key, step == size / 2 ? size - 1 : step);
      key = threadIdx.x & step ? min(key, other) : max(key, other);
    }
  }
  return key;
}

// The sum over this lane and those before it, among WIDTH neighbours.
template <int WIDTH>
__device__ inline u32 running_sum(u32 count) {
#pragma unroll
  for (int step = 1; step < WIDTH; step *= 2) {
    const u32 before = __shfl_up_sync(~0u, count, step, WIDTH);
    if (threadIdx.x % WIDTH >= step) count += before;
  }
  return count;
}
