// A row of any width, in `parts` parts with a block for each. The first launch leaves each part's summary in memory,
// and the second reads the row again to write it. Each warp takes `steps` chunks.

#include "share.cuh"

extern "C" __global__ void __maxnreg__(REGISTERS)
    KERNEL(const Tensors tensors, Summary* summaries, i64 cols, int parts, int steps, int is_second) {
  // What the first launch read last is still in L2, so the second starts there.
  const u32 block = is_second ? gridDim.x - 1 - blockIdx.x : blockIdx.x, row = block / parts;
  const int warps = blockDim.x / 32, width = steps * warps * CHUNK * PER_VECTOR;
  const i64 first = (i64)(block % parts) * width;
  const Span part(row * cols + first, min(cols - first, (i64)width));
  const auto read = [&](int step) { return Share(tensors, part, step * warps + threadIdx.x / 32, steps * warps); };

  if (is_second) {
    const Summary whole = merged(summaries + row * parts, parts);
    for (int step = steps - 1; step >= 0; --step) read(step).write(whole);
    return;
  }
  Summary own = {-INFINITY, 0};
  for (int step = 0; step < steps; ++step) {
    const Summary next = read(step).summary();
    const float top = fmaxf(own.top, next.top), shift = finite(top);
    own = {top, BACKWARD ? own.sum + next.sum : own.sum * weight(own.top, shift) + next.sum * weight(next.top, shift)};
  }
  own = merged_in_block(own);
  if (threadIdx.x == 0) summaries[block] = own;
}
