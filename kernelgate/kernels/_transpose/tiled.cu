// A block for each tile, which it loads through its registers.

#include "squares.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    transpose_tiled(const Element* __restrict__ x, Element* __restrict__ out, Shape shape) {
  __shared__ Chunk tile[TILE_CHUNKS];
  Corner corner(shape, blockIdx.x, ROWS, COLS);
  Chunk held[LOADS];  // so that all the loads are in flight before the first is needed
  for_each_load(x, shape, corner, [&](int i, u32, const Chunk* from) { held[i] = *from; });
  for_each_load(x, shape, corner, [&](int i, u32 slot, const Chunk*) { tile[slot] = held[i]; });
  __syncthreads();
  write_turned(tile, out, shape, corner);
}
