// Softmax and its gradient, in one form: sum a term over the row, then work out each element from that sum.
//
//   forward    term = e^(x - top)    result = term / sum
//   backward   term = y * dy         result = y * (dy - sum)
//
// The host defines KERNEL (its name), ELEMENT and BACKWARD. No CUDA header is included, so NVRTC is all it takes.

#include "../_cuda/elements.cuh"

#define INFINITY __int_as_float(0x7f800000)

constexpr int INPUTS = BACKWARD ? 2 : 1;
constexpr u32 NOTHING = BACKWARD ? 0 : ELEMENT::MINUS_INFINITY;  // its term is 0

// Each is contiguous and starts at a multiple of 16 bytes.
struct Tensors {
  const Bits* in[2];  // x, or y and dy
  Bits* out;
};

// Of a row or a part of one. A gradient's `top` is unused.
struct alignas(8) Summary {
  float top, sum;
};

// e^(value - top). Subtracting first keeps it exact near the top, and finite for masks such as -3e38.
__device__ inline float weight(float value, float top) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"((value - top) * 1.4426950408889634f));
  return result;
}

// A part with only -inf must add 0 to the sum, not the NaN of -inf - -inf. A whole row of it gives 0 / 0, as in torch.
__device__ inline float finite(float top) { return top == -INFINITY ? 0 : top; }

__device__ inline float term(float first, float last, float top) {
  return BACKWARD ? first * last : weight(first, top);
}

struct Result {
  float top, factor;
  __device__ Result(Summary row) : top(finite(row.top)), factor(BACKWARD ? row.sum : __fdividef(1, row.sum)) {}
  __device__ float operator()(float first, float last) const {
    return BACKWARD ? first * (last - factor) : weight(first, top) * factor;
  }
};

// A whole warp calls this, and each lane gets the answer.
__device__ inline Summary merged(const Summary* parts, int count) {
  float top = -INFINITY, sum = 0;
  if (!BACKWARD) {
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < count; i += 32) top = fmaxf(top, parts[i].top);
    top = max_of_lanes<32>(top);
  }
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < count; i += 32) {
    sum += BACKWARD ? parts[i].sum : parts[i].sum * weight(parts[i].top, finite(top));
  }
  return {top, sum_of_lanes<32>(sum)};
}

// From each warp's summary. Once in a kernel, since nothing guards the shared memory against a second use.
__device__ inline Summary merged_in_block(Summary own) {
  __shared__ Summary warps[32];
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = own;
  __syncthreads();
  return merged(warps, blockDim.x / 32);
}
