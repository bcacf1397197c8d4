// RMS norm, with a row for each group of threads. Each element is read once and written once.

#include "rows.cuh"

struct Call {
  const Chunk<ELEMENT> *x, *residual;
  const Chunk<WEIGHT>* weight;
  Chunk<OUTPUT>* y;
  Chunk<ELEMENT>* total;
  float eps, offset;
};

struct Shape {
  Rows rows;
  Strides out, x, residual;
};

// The fewest that spill nothing. With the few more that ptxas would take, an SM has too few rows in flight.
constexpr int REGISTERS = CHUNKS > 2 || sizeof(Chunk<WEIGHT>) > 16 ? 128 : RESIDUAL ? 48 : 40;

template <class Weight>
__device__ inline Floats product(const Chunk<ELEMENT>& normed, const Chunk<Weight>& factor) {
  Floats y = normed.floats();
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) y[i] *= factor.floats()[i];
  return y;
}

// Factors of one type needn't be unpacked.
__device__ inline Chunk<ELEMENT> product(Chunk<ELEMENT> normed, const Chunk<ELEMENT>& factor) {
#pragma unroll
  for (int i = 0; i < Chunk<ELEMENT>::WORDS; ++i) normed.words[i] = ELEMENT::product(normed.words[i], factor.words[i]);
  return normed;
}

extern "C" __global__ void __maxnreg__(REGISTERS) rms_norm_forward(const Call call, const Shape shape) {
  __shared__ float shared[1][MOST_WARPS];
  const Rows& rows = shape.rows;
  u32 group = threadIdx.x;
  const u32 lanes = rows.lanes.value, lane = rows.lanes.split(group), row = blockIdx.x * rows.groups + group;
  const u32 end = row < rows.count ? rows.chunks : 0;
  const Index at = rows.grid.at(row);
  const u64 x_at = shape.x.to(at), out_at = shape.out.to(at);
  const float share = __fdividef(1, rows.chunks * CHUNK);
  await_inputs();

  Chunk<ELEMENT> x[CHUNKS] = {}, residual[CHUNKS] = {};
  Chunk<WEIGHT> weight[CHUNKS] = {};
#pragma unroll
  for (u32 c = 0, column = lane; c < CHUNKS; ++c, column += lanes) {
    if (WEIGHTED && column < end) weight[c] = load(call.weight + column);
    if (column < end) x[c] = load(call.x + x_at + column);
    if (RESIDUAL && column < end) residual[c] = load(call.residual + shape.residual.to(at) + column);
  }

  float squares[1] = {};
#pragma unroll
  for (u32 c = 0, column = lane; c < CHUNKS; ++c, column += lanes) {
    if constexpr (RESIDUAL) {
      Floats total = x[c].floats();
      const Floats added = residual[c].floats();
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) total[i] += added[i];
      if (column < end) store(call.total + out_at + column, total);
      x[c] = Chunk<ELEMENT>::of(total);
    }
    const Floats values = x[c].floats();
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) squares[0] += values[i] * values[i];
  }
  sum_in_group(squares, group, lanes, shared);
  const float scale = rsqrtf(squares[0] * share + call.eps);

#pragma unroll
  for (u32 c = 0, column = lane; c < CHUNKS; ++c, column += lanes) {
    Floats y = x[c].floats();
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) y[i] *= scale;
#if CAST_FIRST && WEIGHTED
    if (call.offset) weight[c] = Chunk<WEIGHT>::of(factor_of(weight[c], call.offset));
    if (column < end) store(call.y + out_at + column, product(Chunk<ELEMENT>::of(y), weight[c]));
#else
    const Floats factor = factor_of(weight[c], call.offset);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) y[i] *= factor[i];
    if (column < end) store(call.y + out_at + column, y);
#endif
  }
}
