// Any sizes at any address, still with 128-bit accesses. Needs ROWS, COLS, THREADS and SECTOR.
//
// Each row of a tile is loaded as the aligned vectors that cover it, so in shared memory it has a shift of its own.
// Each column is moved up until it starts on a sector of the output, since a sector that two blocks share is written
// twice. So the tile has a sector's worth of rows more, at its top.

#include "../_cuda/asynchronous.cuh"
#include "tile.cuh"

constexpr int HEIGHT = SECTOR + ROWS, ACROSS = COLS / PER_VECTOR + 1;

struct Tile {
  Vector* vectors;
  i64 start;          // its first element's index in the input; negative above the first matrix
  int low, high;      // the rows that exist and are needed
  int width;
  u32 address, cols;  // in elements, and only their last bits matter

  // The padding puts rows that are a vector apart into different banks.
  __device__ Vector* row(u32 r) const { return vectors + r * ACROSS + r / PER_VECTOR; }
  __device__ u32 shift(u32 r) const { return (address + r * cols) % PER_VECTOR; }
  __device__ const Element* element(u32 r, u32 c) const { return reinterpret_cast<Element*>(row(r)) + shift(r) + c; }
};

__device__ inline void fill(const Tile& tile, const Element* x, const Shape& shape) {
  constexpr int STEP = THREADS / ACROSS / PER_VECTOR * PER_VECTOR;  // all of a thread's rows have the same shift
  int first = threadIdx.x / ACROSS, place = threadIdx.x % ACROSS, col = place * PER_VECTOR - tile.shift(first);
  if (first >= STEP || col >= tile.width) return;
  i64 at = tile.start + first * shape.cols + col, total = shape.batch * shape.rows * shape.cols;
  Vector* to = tile.row(first) + place;
  constexpr int APART = STEP * ACROSS + STEP / PER_VECTOR;

  i64 begin = tile.start + tile.low * shape.cols, end = tile.start + (tile.high - 1) * shape.cols + tile.width;
  if (begin >= PER_VECTOR && end + PER_VECTOR <= total) {
    const Element* from = settled(x + at);
#pragma unroll
    for (int r = 0; r < HEIGHT; r += STEP, to += APART) {
      if (first + r >= tile.low && first + r < tile.high) load_async(shared_address(to), from + r * shape.cols);
    }
    return;
  }
  // The tensor's first and last vectors may stick out of it.
#pragma unroll 1
  for (int r = first; r < tile.high; r += STEP, to += APART, at += STEP * shape.cols) {
    if (r < tile.low) continue;
    if (at >= 0 && at + PER_VECTOR <= total) {
      load_async(shared_address(to), x + at);
    } else {
      for (int i = max(-at, 0ll); i < min(total - at, i64(PER_VECTOR)); ++i) to->at[i] = x[at + i];
    }
  }
}

// The row of the tile at which a column's share begins. `start` is the index in the output of the column's row 0.
__device__ inline int first_row(i64 start) { return SECTOR - u32(start) % SECTOR; }

__device__ inline void write_vectors(const Tile& tile, Element* out, i64 start, i64 rows) {
  constexpr int DOWN = ROWS / PER_VECTOR, STEP = THREADS / DOWN;
  static_assert(STEP % SECTOR == 0, "all of a thread's columns must begin at the same row");
  int col = threadIdx.x / DOWN;
  start += col * rows;
  int row = first_row(start) + threadIdx.x % DOWN * PER_VECTOR;
  if (row < tile.low || row + PER_VECTOR > tile.high) return;
  out = settled(out + start + row);
#pragma unroll
  for (int c = 0; c < COLS; c += STEP) {
    if (col + c >= tile.width) return;
    Vector turned;
#pragma unroll
    for (int i = 0; i < PER_VECTOR; ++i) turned.at[i] = tile.element(row + i, col)[c];
    store(out + c * rows, turned);
  }
}

// Each column's vector that the matrix's edge cuts through, just above row `edge`, with a thread for each element.
__device__ inline void write_cut(const Tile& tile, Element* out, i64 start, i64 rows, int edge) {
  constexpr int STEP = THREADS / PER_VECTOR;
  static_assert(STEP % SECTOR == 0, "all of a thread's columns must begin at the same row");
  int col = threadIdx.x / PER_VECTOR;
  start += col * rows;
  int above = u32(start + edge) % PER_VECTOR, row = edge - above + threadIdx.x % PER_VECTOR, first = first_row(start);
  if (above == 0 || row < max(tile.low, first) || row >= min(tile.high, first + ROWS)) return;
#pragma unroll
  for (int c = 0; c < COLS; c += STEP) {
    if (col + c < tile.width) out[start + c * rows + row] = tile.element(row, col)[c];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    transpose_shifted(const Element* __restrict__ x, Element* __restrict__ out, Shape shape) {
  __shared__ Vector vectors[HEIGHT * ACROSS + HEIGHT / PER_VECTOR];
  Corner corner(shape, blockIdx.x, ROWS, COLS);
  corner.row -= SECTOR;
  Tile tile;
  tile.vectors = vectors;
  tile.start = corner.in_input(shape);
  // The more twos in the number of rows, the less far a column moves up.
  tile.low = max(-corner.row, min(shape.rows & -shape.rows, i64(SECTOR)));
  tile.high = min(shape.rows - corner.row, i64(HEIGHT));
  tile.width = min(shape.cols - corner.col, i64(COLS));
  tile.address = u64(x) / BYTES + tile.start;
  tile.cols = shape.cols;

  fill(tile, x, shape);
  commit_loads();
  await_loads<0>();
  __syncthreads();

  i64 start = corner.in_output(shape);
  write_vectors(tile, out, start, shape.rows);
  if (corner.row < 0) write_cut(tile, out, start, shape.rows, tile.low);
  if (corner.row + tile.high == shape.rows) write_cut(tile, out, start, shape.rows, tile.high);
}
