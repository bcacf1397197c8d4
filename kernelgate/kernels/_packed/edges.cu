// The table of edges that runs.cuh reads, by the first block. Any other blocks write a split's padding.

#include "runs.cuh"

struct Lengths {
  const char* values;
  i64 stride, itemsize;
  i64 total;  // rows
  char* padding;
  i64 padding_bytes;

  __device__ i64 at(i64 segment) const {
    const char* value = values + segment * stride * itemsize;
    return min(max(itemsize == 8 ? *(const i64*)value : *(const int*)value, 0ll), total);
  }
};

constexpr int THREADS = 1024, EACH = 4;

__device__ i64 warp_prefix(i64 value) {
  for (int step = 1; step < 32; step *= 2) {
    i64 below = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  return value;
}

__device__ void clear(char* to, i64 bytes) {
  i64 thread = i64(blockIdx.x - 1) * blockDim.x + threadIdx.x, threads = i64(gridDim.x - 1) * blockDim.x;
  i64 head = min(bytes, i64(-u64(to) % 16)), vectors = (bytes - head) / 16, tail = head + 16 * vectors;
  for (i64 i = thread; i < vectors; i += threads) ((uint4*)(to + head))[i] = uint4{};
  if (thread < head) to[thread] = 0;
  if (tail + thread < bytes) to[tail + thread] = 0;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    packed_edges(Lengths a, Lengths b, longlong2* edges, i64 segments, i64 row_bytes) {
  admit_copy();
  if (blockIdx.x > 0) {
    clear(a.padding, a.padding_bytes);
    clear(b.padding, b.padding_bytes);
    return;
  }
  __shared__ longlong2 of_warps[THREADS / 32];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  longlong2 done{};
  for (i64 base = 0; base < segments; base += blockDim.x * EACH) {
    i64 first = base + threadIdx.x * EACH;
    longlong2 lengths[EACH], own{};
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      lengths[i] = first + i < segments ? longlong2{a.at(first + i), b.at(first + i)} : longlong2{};
      own = {own.x + lengths[i].x, own.y + lengths[i].y};
    }
    longlong2 in_warp{warp_prefix(own.x), warp_prefix(own.y)};
    if (lane == 31) of_warps[warp] = in_warp;
    __syncthreads();
    longlong2 sum = lane < blockDim.x / 32 ? of_warps[lane] : longlong2{};
    __syncthreads();
    longlong2 in_block{warp_prefix(sum.x), warp_prefix(sum.y)};
    i64 a_start = done.x + __shfl_sync(~0u, in_block.x - sum.x, warp) + in_warp.x - own.x;
    i64 b_start = done.y + __shfl_sync(~0u, in_block.y - sum.y, warp) + in_warp.y - own.y;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if (first + i < segments) edges[first + i] = {min(a_start, a.total) * row_bytes, min(b_start, b.total) * row_bytes};
      a_start += lengths[i].x, b_start += lengths[i].y;
    }
    done = {done.x + __shfl_sync(~0u, in_block.x, 31), done.y + __shfl_sync(~0u, in_block.y, 31)};
  }
  if (threadIdx.x == 0) edges[segments] = {a.total * row_bytes, b.total * row_bytes};
}
