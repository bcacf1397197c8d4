#include <cooperative_groups.h>

namespace cg = cooperative_groups;

__device__ int at() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Reverses a group's values through global memory. Odd blocks write late, so a barrier that didn't hold would show.
template <typename Group>
__device__ void reverse(const Group& group, const int* given, int* staged, int* reversed) {
  if (blockIdx.x % 2) {
    for (const long long start = clock64(); clock64() - start < 200000;) {}
  }
  staged[at()] = given[at()];
  group.sync();
  const int rank = group.thread_rank(), threads = group.num_threads();
  reversed[at()] = staged[at() - rank + (threads - 1 - rank)];
}

#if TILE_REDUCE
#include <cooperative_groups/reduce.h>

constexpr int TILE = 16;

extern "C" __global__ void tile_reduce(const float* given, float* sums) {
  sums[at()] = cg::reduce(cg::tiled_partition<TILE>(cg::this_thread_block()), given[at()], cg::plus<float>());
}
#elif GRID_SYNC
extern "C" __global__ void grid_sync(const int* given, int* staged, int* reversed) {
  reverse(cg::this_grid(), given, staged, reversed);
}
#elif CLUSTER_SYNC
extern "C" __global__ void cluster_sync(const int* given, int* staged, int* reversed) {
  reverse(cg::this_cluster(), given, staged, reversed);
}
#endif
