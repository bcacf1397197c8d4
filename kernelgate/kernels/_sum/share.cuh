// One thread's share of a row's sum. The kernels differ in how they bring the shares together.

#include "../_cuda/elements.cuh"

constexpr int IN_FLIGHT = 4;  // 16-byte loads. With 1,024 threads on an SM, that covers the latency of memory.

// Every kernel's argument.
struct Job {
  const Bits* x;
  Bits* out;
  float* partials;  // `pieces` for each row, if there is more than one
  u64 rows, cols;
  u32 pieces;  // the blocks that share a row
};

__device__ inline float total(Half half) { return as_float(half); }

__device__ inline float total(u32 word) {
  float values[2];
  ELEMENT::unpack(word, values);
  return PER_WORD == 1 ? values[0] : values[0] + values[1];
}

__device__ inline float total(uint2 two) { return total(two.x) + total(two.y); }
__device__ inline float total(uint4 four) { return (total(four.x) + total(four.y)) + (total(four.z) + total(four.w)); }

// LANES threads share a piece, which is every `pieces`th tile of the row. A row may start and end at any element.
template <int LANES>
__device__ inline float share(const Job& job, u64 row, u32 lane, u32 piece, u32 pieces) {
  constexpr int TILE = IN_FLIGHT * LANES;
  static_assert(LANES >= PER_VECTOR);
  const Bits* from = job.x + row * job.cols;
  const u32 head = min(job.cols, -u64(from) % 16 / sizeof(Bits)), tail = (job.cols - head) % PER_VECTOR;
  const u64 start = u64(piece) * TILE + lane, step = u64(pieces) * TILE;
  const uint4* at = reinterpret_cast<const uint4*>(from + head) + start;
  long long left = (job.cols - head) / PER_VECTOR - start;
  float sum = 0;
#pragma unroll 1
  for (bool ends = piece == 0; ends || left > 0; ends = false, left -= step, at += step) {
    // Loaded in here, the elements outside whole vectors arrive together with the first vectors.
    const Bits first = ends && lane < head ? from[lane] : 0;
    const Bits last = ends && lane < tail ? from[job.cols - tail + lane] : 0;
    uint4 loaded[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (i * LANES < left) loaded[i] = __ldg(at + i * LANES);  // every cache hint slows a long stream
    }
    float batch = total(loaded[0]);
#pragma unroll
    for (int i = 1; i < IN_FLIGHT; ++i) batch += total(loaded[i]);
    sum += batch + total(first) + total(last);
  }
  return sum;
}

// `piece` counts through all the rows.
__device__ inline float share_of_piece(const Job& job, u32 piece) {
  return share<THREADS>(job, piece / job.pieces, threadIdx.x, piece % job.pieces, job.pieces);
}

__device__ inline float share_of_partials(const Job& job, u32 row) {
  float sum = 0;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < job.pieces; first += IN_FLIGHT * THREADS) {
    float loaded[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * THREADS < job.pieces) loaded[i] = job.partials[row * job.pieces + first + i * THREADS];
    }
    for (const float partial : loaded) sum += partial;
  }
  return sum;
}

// These two take the sum from the block's first thread.
__device__ inline void store_row(const Job& job, u32 row, float sum) {
  if (threadIdx.x == 0) job.out[row] = as_bits(sum);
}

__device__ inline void store_piece(const Job& job, u32 piece, float sum) {
  if (job.pieces == 1) store_row(job, piece, sum);
  else if (threadIdx.x == 0) job.partials[piece] = sum;
}

// Without the 1, ptxas saves registers by waiting for some loads before it starts the others.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
