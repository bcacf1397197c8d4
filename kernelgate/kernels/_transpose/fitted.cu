// For matrices that would leave a square tile mostly empty. The tile is chosen at run time: several whole matrices, or
// a stretch of a thin one. Threads count through it in the input's order to load, and in the output's to store.
//
// Finding an element costs more than moving it. So WHOLE_ROWS and WHOLE_COLS say which side has no gaps to skip.

#include "tile.cuh"

// Exact for the numbers in a tile.
struct Divisor {
  u32 value, inverse, shift;
  __device__ u32 into(u32 number) const { return number * inverse >> shift; }
};

struct Fit {
  Divisor height, width;
  u32 matrices, pitch;  // the pitch in shared memory is odd, which spreads a column over the banks
};

extern "C" __global__ void __launch_bounds__(1024, 2)
    transpose_fitted(const Element* __restrict__ x, Element* __restrict__ out, Shape shape, Fit fit) {
  extern __shared__ char tile[];
  u32 height = fit.height.value, width = fit.width.value;
  // A last tile moves back and overlaps its neighbour, as does a tile's last warp, so no access needs a bounds check.
  Corner corner(shape, blockIdx.x, height, width);
  corner.matrix = min(corner.matrix * fit.matrices, shape.batch - fit.matrices);
  corner.row = min(corner.row, shape.rows - height);
  corner.col = min(corner.col, shape.cols - width);
  u32 own = threadIdx.x / 32 * 32 * EACH;
  u32 first = min(own, fit.matrices * height * width - 32 * EACH) + threadIdx.x % 32;
  x = settled(x + corner.in_input(shape) + first);
  out = settled(out + corner.in_output(shape) + first);

  Element held[EACH];
  u32 gap = WHOLE_ROWS ? 0 : shape.cols - width;
#pragma unroll
  for (int i = 0; i < EACH; ++i) held[i] = (x + fit.width.into(first + 32 * i) * gap)[32 * i];
  u32 to = shared_address(tile) + first * BYTES, padding = (fit.pitch - width) * BYTES;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    u32 at = to + fit.width.into(first + 32 * i) * padding + 32 * i * BYTES;
    // Two warps never write to the same place. As C++, this would be a branch for each element.
    asm volatile("{.reg .pred mine; setp.ge.s32 mine, %0, %1; @mine st.shared.b%2 [%3], %4;}"
                 ::"r"(32 * i), "r"(own - first), "n"(8 * BYTES), "r"(at), "r"(u32(held[i])) : "memory");
  }
  __syncthreads();

  gap = WHOLE_COLS ? 0 : shape.rows - height;
  u32 per_row = fit.pitch * BYTES, per_line = BYTES - height * per_row, per_matrix = height * per_row - width * BYTES;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    u32 n = first + 32 * i, line = fit.height.into(n), matrix = WHOLE_ROWS && WHOLE_COLS ? fit.width.into(line) : 0;
    u32 at = n * per_row + line * per_line + matrix * per_matrix;
    (out + line * gap)[32 * i] = *reinterpret_cast<Element*>(tile + at);
  }
}
