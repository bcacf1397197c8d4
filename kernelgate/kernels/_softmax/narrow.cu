// Ragged rows of a few vectors or less. Read alone, such a row would be mostly loose ends, so a block moves `tile` rows
// through shared memory as one run of vectors. There LANES lanes take a row, with up to ITEMS elements each.
//
// `tile` is a multiple of 8, which keeps each run aligned, and of the rows that a warp takes at once.

#include "../_cuda/asynchronous.cuh"
#include "formula.cuh"

extern "C" __global__ void KERNEL(const Tensors tensors, i64 rows, int cols, int tile) {
  extern __shared__ uint4 staged[];
  const i64 start = (i64)blockIdx.x * tile * cols;
  const int own_rows = min(rows - (i64)blockIdx.x * tile, (i64)tile);
  const int size = own_rows * cols, vectors = size / PER_VECTOR;
  const int loose = vectors * PER_VECTOR + threadIdx.x;  // at the tensor's end
  Bits* const first = reinterpret_cast<Bits*>(staged);

  await_inputs();
  for (int in = 0; in < INPUTS; ++in) {
    Bits* const to = first + in * tile * cols;
    for (int v = threadIdx.x; v < vectors; v += THREADS) {
      load_async(shared_address(to + v * PER_VECTOR), tensors.in[in] + start + v * PER_VECTOR);
    }
    if (loose < size) to[loose] = tensors.in[in][start + loose];
  }
  commit_loads();
  await_loads<0>();
  __syncthreads();

  const int lane = threadIdx.x % LANES;
  for (int row = threadIdx.x / LANES; row < tile; row += THREADS / LANES) {
    const int left = row < own_rows ? cols - lane : 0;
    Bits* const own = first + row * cols + lane;
    float values[INPUTS][ITEMS], top = -INFINITY, sum = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      for (int in = 0; in < INPUTS; ++in) {
        values[in][i] = as_float(i * LANES < left ? own[in * tile * cols + i * LANES] : NOTHING);
      }
      top = fmaxf(top, values[0][i]);
    }
    top = max_of_lanes<LANES>(top);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) sum += term(values[0][i], values[INPUTS - 1][i], finite(top));
    const Result result({top, sum_of_lanes<LANES>(sum)});
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const Bits bits = as_bits(result(values[0][i], values[INPUTS - 1][i]));
      if (i * LANES < left) own[i * LANES] = bits;
    }
  }
  __syncthreads();

  for (int v = threadIdx.x; v < vectors; v += THREADS) reinterpret_cast<uint4*>(tensors.out + start)[v] = staged[v];
  if (loose < size) tensors.out[start + loose] = first[loose];
}
