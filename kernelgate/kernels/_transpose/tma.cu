// TMA loads a tile, the block turns it within shared memory, and TMA stores it. Needs ROWS, COLS, THREADS and SWIZZLE,
// which is also the width of a box in bytes. Each map sees its batch as one tall matrix.

#include "../_cuda/asynchronous.cuh"
#include "tile.cuh"

constexpr int BOX = SWIZZLE / BYTES, TILE_BYTES = ROWS * COLS * BYTES, VECTORS = TILE_BYTES / 16 / THREADS;

// Boxes follow one another. TMA exchanges the 16-byte parts of each 128 bytes by the next bits of the address.
template <int HEIGHT>
__device__ inline u32 offset(u32 row, u32 col) {
  u32 plain = (col / BOX * HEIGHT + row) * SWIZZLE + col % BOX * BYTES;
  return plain ^ (plain >> 3 & SWIZZLE - 16);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    transpose_tma(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap out, Shape shape) {
  __shared__ alignas(1024) char tile[TILE_BYTES];  // the period of the widest swizzle
  __shared__ u64 arrival;
  u32 barrier = shared_address(&arrival);
  // A last tile moves back and overlaps its neighbour. Sticking out, it would reach into the next matrix.
  Corner corner(shape, blockIdx.x, ROWS, COLS);
  int row = min(corner.row, shape.rows - ROWS), col = min(corner.col, shape.cols - COLS);

  if (threadIdx.x == 0) {
    barrier_init(barrier, 1);
    show_to_tma();
    barrier_expect(barrier, TILE_BYTES);
    for (int c = 0; c < COLS; c += BOX) {
      u32 to = shared_address(tile + c * ROWS * BYTES);
      load_box(to, x, col + c, corner.matrix * shape.rows + row, barrier);
    }
  }
  __syncthreads();
  barrier_wait(barrier, 0);

  // A warp reads down a column of vectors, which is where the swizzle spares it bank conflicts.
  u32 my_row = threadIdx.x % ROWS, my_col = threadIdx.x / ROWS * PER_VECTOR;
  constexpr int STEP = THREADS / ROWS * PER_VECTOR;
  Vector held[VECTORS];
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    held[i] = *reinterpret_cast<Vector*>(tile + offset<ROWS>(my_row, my_col + i * STEP));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
#pragma unroll
    for (int j = 0; j < PER_VECTOR; ++j) {
      *reinterpret_cast<Element*>(tile + offset<COLS>(my_col + i * STEP + j, my_row)) = held[i].at[j];
    }
  }
  show_to_tma();
  __syncthreads();

  if (threadIdx.x == 0) {
    for (int r = 0; r < ROWS; r += BOX) {
      store_box(out, row + r, corner.matrix * shape.cols + col, shared_address(tile + r * COLS * BYTES));
    }
    await_stores<0>();
  }
}
