// The maximum of each segment of each row. A row's top k lie within the k segments whose maxima are the top k.
//
// A segment is 2^shift elements, from one vector to 32. They are counted from the 16-byte boundary before the row, so
// that any row is read by vectors. The host defines ELEMENT, THREADS and VECTORS (loads by each thread).

#include "order.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    topk_maxima(const Bits* x, Bits* __restrict__ maxima, long long stride, u32 cols, u32 segments, u32 shift,
                u32 blocks_in_row) {
  const long long number = blockIdx.x / blocks_in_row;
  const Row row{x + number * stride, cols};
  const u32 first = (blockIdx.x % blocks_in_row * VECTORS * THREADS + threadIdx.x) * PER_VECTOR;
  auto position = [&](int v) { return first + v * THREADS * PER_VECTOR; };
  auto index = [&](int v) { return position(v) - row.skew(); };
  auto is_whole = [&](int v) { return position(v) >= row.skew() && index(v) + PER_VECTOR <= cols; };

  uint4 held[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    held[v] = {EMPTY, EMPTY, EMPTY, EMPTY};
    if (is_whole(v)) held[v] = __ldg(reinterpret_cast<const uint4*>(row.data + index(v)));
  }

  float largest[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const u32 words[] = {held[v].x, held[v].y, held[v].z, held[v].w};
    float values[PER_VECTOR];
    for (int w = 0; w < 4; ++w) ELEMENT::unpack(words[w], values + w * PER_WORD);
    if (!is_whole(v) && position(v) < row.skew() + cols) {
      for (int i = 0; i < PER_VECTOR; ++i) values[i] = as_float(row.bits(index(v) + i));
    }
    largest[v] = values[0];
    for (int i = 1; i < PER_VECTOR; ++i) largest[v] = larger(largest[v], values[i]);
  }

  const u32 lanes = (1u << shift) / PER_VECTOR;
  for (u32 step = lanes / 2; step; step /= 2) {
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) largest[v] = larger(largest[v], __shfl_xor_sync(~0u, largest[v], step));
  }
  if (threadIdx.x & (lanes - 1)) return;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const float twice[] = {largest[v], largest[v]};
    const u32 segment = position(v) >> shift;
    if (segment < segments) maxima[number * segments + segment] = ELEMENT::pack(twice);
  }
}
