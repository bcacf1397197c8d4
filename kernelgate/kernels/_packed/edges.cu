// The table of edges that runs.cuh reads, a segment for each thread. Any further blocks write a split's padding.
//
// Each block adds up the earlier blocks' lengths for itself: for thousands of segments that is quicker than waiting.
// Lengths are clamped and the last edge is the total, so whatever they hold, the runs cover each side exactly once.

#include "runs.cuh"

constexpr int IN_FLIGHT = 4;

__device__ inline i64 warp_prefix(i64 value) {
  for (int step = 1; step < 32; step *= 2) {
    i64 below = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  return value;
}

__device__ inline void clear(char* to, i64 bytes, i64 thread, i64 threads) {
  i64 head = min(bytes, i64(-u64(to) % 16)), vectors = (bytes - head) / 16, tail = head + 16 * vectors;
#pragma unroll 1
  for (i64 i = thread; i < vectors; i += threads) ((uint4*)(to + head))[i] = uint4{};
  if (thread < head) to[thread] = 0;
  if (tail + thread < bytes) to[tail + thread] = 0;
}

// Even blocks take a, and odd ones b.
extern "C" __global__ void __launch_bounds__(1024, 1)
    packed_edges(const __grid_constant__ Sides sides, i64* edges, i64 segments, i64 row_bytes, i64 summing) {
  admit_copy();
  const Side& side = sides.at[blockIdx.x % 2];
  int block = blockIdx.x / 2, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (block >= summing) {
    clear(side.padding, side.padding_bytes, (block - summing) * blockDim.x + threadIdx.x,
          (gridDim.x / 2 - summing) * blockDim.x);
    return;
  }
  int segment = block * blockDim.x + threadIdx.x, count = segments;
  i64 own = 0, earlier = 0;
#pragma unroll 1
  for (int last = segment; last >= 0; last -= IN_FLIGHT * blockDim.x) {
    i64 lengths[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) lengths[i] = side.length(min(max(last - i * int(blockDim.x), 0), count - 1));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      int other = last - i * blockDim.x;
      own += other == segment ? lengths[i] : 0;
      earlier += other >= 0 && other < segment ? lengths[i] : 0;
    }
  }

  __shared__ i64 of_warps[2][32];  // a warp's share of the earlier blocks' lengths, without and with its own
  i64 in_warp = warp_prefix(own);
  earlier = warp_prefix(earlier);
  if (lane == 31) of_warps[0][warp] = earlier, of_warps[1][warp] = earlier + in_warp;
  __syncthreads();
  i64 before = __shfl_sync(~0u, warp_prefix(lane < blockDim.x / 32 ? of_warps[lane < warp][lane] : 0), 31);
  i64* edge = edges + 2 * i64(segment) + blockIdx.x % 2;
  if (segment < count) edge[0] = min(before + in_warp - own, side.total) * row_bytes;
  if (segment == count - 1) edge[2] = side.total * row_bytes;
}
