// Through shared memory, by the copy engine: one load for the tile, and a store for each run in it.
// A block is one warp. Defines: SPLIT; TILE, in bytes.

#include "runs.cuh"

extern "C" __global__ void __launch_bounds__(32) packed_bulk(const __grid_constant__ Problem problem) {
  __shared__ alignas(128) uint4 staged[TILE / 16];
  __shared__ u64 barrier;
  Tile<SPLIT, TILE> tile(problem);
  u32 stage = shared_address(staged), arrived = shared_address(&barrier);
  if (!tile.source) {
    for (int i = threadIdx.x; i < TILE / 16; i += 32) staged[i] = uint4{};
    show_to_tma();
  } else if (threadIdx.x == 0) {
    barrier_init(arrived, 1);
    show_to_tma();
    barrier_expect(arrived, tile.end - tile.begin);
    load_bulk(stage, tile.source + tile.begin, tile.end - tile.begin, arrived, cache_policy(false));
  }
  __syncwarp();

  await_edges();
  // Searching anew for each 32 runs skips any stretch of empty ones.
  for (i64 at = tile.begin; at < tile.end;) {
    int run = min(tile.find(at) + threadIdx.x, tile.runs);
    i64 from = max(tile.start(run), at), until = min(tile.start(min(run + 1, tile.runs)), tile.end);
    char* to = from < until ? tile.target(run) + from : nullptr;
    if (tile.source) barrier_wait(arrived, 0);
    if (to) store_bulk(to, stage + (from - tile.begin), until - from, cache_policy(false));
    at = __shfl_sync(~0u, until, 31);
  }
  await_stores<0>();
}
