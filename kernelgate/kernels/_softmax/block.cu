// A row for each block, whose warps meet once in shared memory.

#include "share.cuh"

extern "C" __global__ void __maxnreg__(REGISTERS) KERNEL(const Tensors tensors, i64 rows, int cols) {
  Share share(tensors, Span((i64)blockIdx.x * cols, cols), threadIdx.x / 32, blockDim.x / 32);
  share.write(merged_in_block(share.summary()));
}
