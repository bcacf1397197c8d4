// A block takes RUN tiles in turn, and cp.async fills the next STAGES - 1 while it writes one.

#include "../_cuda/asynchronous.cuh"
#include "squares.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    transpose_pipelined(const Element* __restrict__ x, Element* __restrict__ out, Shape shape) {
  extern __shared__ Chunk stages[][TILE_CHUNKS];
  u32 first = blockIdx.x * RUN;
  int count = min(shape.batch * shape.down * shape.across - first, i64(RUN));
  for (int i = 1 - STAGES; i < count; ++i) {
    if (int ahead = i + STAGES - 1; ahead < count) {
      for_each_load(x, shape, Corner(shape, first + ahead, ROWS, COLS), [&](int, u32 slot, const Chunk* from) {
        load_async(shared_address(stages[ahead % STAGES] + slot), from);
      });
    }
    commit_loads();  // even if empty, so that the same number of groups is always ahead
    if (i < 0) continue;
    await_loads<STAGES - 1>();
    __syncthreads();
    write_turned(stages[i % STAGES], out, shape, Corner(shape, first + i, ROWS, COLS));
    __syncthreads();
  }
}
