// A tile in shared memory that is filled by rows, and emptied in squares of ACCESS × ACCESS elements, each of which one
// thread turns in its registers. Needs ROWS, COLS, THREADS, ACCESS and SWIZZLED.
// ACCESS must divide both of the input's sizes.

#include "tile.cuh"

using Chunk = Pack<ACCESS>;

constexpr int DOWN = ROWS / ACCESS, ACROSS = COLS / ACCESS;
constexpr int PADDING = SWIZZLED ? 0 : sizeof(Chunk) < 4 ? 2 : 1;  // in chunks, and at least a bank
constexpr int TILE_CHUNKS = ROWS * ACROSS + DOWN * PADDING;
constexpr int ROWS_AT_ONCE = THREADS / ACROSS, LOADS = ROWS / ROWS_AT_ONCE;

// Neighbouring threads read squares that lie one below the other, and must find them in different banks.
__device__ inline u32 slot(u32 row, u32 chunk) {
  return row * ACROSS + (SWIZZLED ? chunk ^ row / ACCESS % 8 : chunk + row / ACCESS * PADDING);
}

// Calls visit(count, slot, address) for each chunk that this thread brings in.
template <class Visit>
__device__ inline void for_each_load(const Element* x, const Shape& shape, Corner corner, Visit visit) {
  int height = min(shape.rows - corner.row, i64(ROWS)), width = min(shape.cols - corner.col, i64(COLS));
  int row = threadIdx.x / ACROSS, chunk = threadIdx.x % ACROSS;
  x = settled(x + corner.in_input(shape) + row * shape.cols + chunk * ACCESS);
  if (chunk * ACCESS >= width) return;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    int below = i * ROWS_AT_ONCE;
    auto from = reinterpret_cast<const Chunk*>(x + below * shape.cols);
    if (row + below < height) visit(i, slot(row + below, chunk), from);
  }
}

__device__ inline void write_turned(const Chunk* tile, Element* out, const Shape& shape, Corner corner) {
  int height = min(shape.rows - corner.row, i64(ROWS)), width = min(shape.cols - corner.col, i64(COLS));
  int row = threadIdx.x % DOWN * ACCESS, first = threadIdx.x / DOWN;
  out = settled(out + corner.in_output(shape) + first * ACCESS * shape.rows + row);
#pragma unroll
  for (int further = 0; further < ACROSS; further += THREADS / DOWN) {
    if (row >= height || (first + further) * ACCESS >= width) return;
    Chunk square[ACCESS];
#pragma unroll
    for (int i = 0; i < ACCESS; ++i) square[i] = tile[slot(row + i, first + further)];
#pragma unroll
    for (int j = 0; j < ACCESS; ++j) {
      Chunk turned;
#pragma unroll
      for (int i = 0; i < ACCESS; ++i) turned.at[i] = square[i].at[j];
      store(out + (further * ACCESS + j) * shape.rows, turned);
    }
  }
}
