// The table of edges, made by each block for itself in shared memory while its tile is on its way. A short copy then
// needn't wait for edges.cu. It holds the same numbers, for up to OWN_SEGMENTS segments and under 2 GiB.

constexpr int EACH = OWN_SEGMENTS / THREADS;  // segments for a thread
static_assert(EACH == 4, "a thread's edges are one vector");

__shared__ __align__(16) u32 own_edges[2][OWN_SEGMENTS + EACH];

struct OwnLengths {
  i64 held[2][EACH];

  // Only starts the loads, so that the tile's can follow at once.
  __device__ explicit OwnLengths(const Problem& problem) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int i = 0; i < EACH; ++i) {
        int segment = i * THREADS + threadIdx.x;
        held[side][i] = segment < int(problem.segments) ? problem.sides.at[side].given(segment) : 0;
      }
    }
  }

  // The whole block calls it. Each sum stops at its side's total, so none overflows.
  __device__ void make_edges(const Problem& problem) const {
    __shared__ u32 of_warps[2][THREADS / 32];
    const u32 totals[2] = {u32(problem.a_bytes), u32(problem.b_bytes)};
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int i = 0; i < EACH; ++i) {
        u32 rows = problem.sides.at[side].clamped(held[side][i]);
        own_edges[side][i * THREADS + threadIdx.x] = rows * u32(problem.row_bytes);
      }
    }
    __syncthreads();

    u32 starts[2][EACH];  // from the warp's first segment
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      uint4 own = ((const uint4*)own_edges[side])[threadIdx.x];
      u32 total = totals[side], two = min(own.x + own.y, total), three = min(two + own.z, total);
      u32 through = min(three + own.w, total);
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        u32 below = __shfl_up_sync(~0u, through, step);
        if (lane >= step) through = min(through + below, total);
      }
      if (lane == 31) of_warps[side][warp] = through;
      u32 before = __shfl_up_sync(~0u, through, 1);
      if (lane == 0) before = 0;
      starts[side][0] = before, starts[side][1] = min(before + own.x, total);
      starts[side][2] = min(before + two, total), starts[side][3] = min(before + three, total);
    }
    __syncthreads();

#pragma unroll
    for (int side = 0; side < 2; ++side) {
      u32 total = totals[side], before = 0, edges[EACH];
#pragma unroll
      for (int other = 0; other < THREADS / 32 - 1; ++other) {
        if (other < warp) before = min(before + of_warps[side][other], total);
      }
#pragma unroll
      for (int i = 0; i < EACH; ++i) {
        edges[i] = int(EACH * threadIdx.x) + i < int(problem.segments) ? min(before + starts[side][i], total) : total;
      }
      ((uint4*)own_edges[side])[threadIdx.x] = uint4{edges[0], edges[1], edges[2], edges[3]};
      if (threadIdx.x == 0) own_edges[side][OWN_SEGMENTS] = total;
    }
    __syncthreads();
  }
};
