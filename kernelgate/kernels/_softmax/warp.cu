// A row for each group of LANES lanes, which need only shuffles to agree.

#include "share.cuh"

extern "C" __global__ void __maxnreg__(REGISTERS) KERNEL(const Tensors tensors, i64 rows, int cols) {
  const i64 row = (i64)blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES;
  await_inputs();
  Share share(tensors, Span(row * cols, row < rows ? cols : 0), 0, 1);  // spare lanes stay, for the shuffles
  share.write(share.summary());
}
