// RMS norm's gradients. The blocks all run at once and take rows in turn, each summing its part of the weight's
// gradient in registers. A second kernel adds the parts, in a fixed order.
// With AHEAD, a thread loads its next row before it works on this one.

#include "rows.cuh"

struct Call {
  const Chunk<ELEMENT>* x;  // with the residual added
  const Chunk<WEIGHT>* weight;
  const Chunk<OUTPUT>* dy;
  const Chunk<ELEMENT>* d_total;
  Chunk<ELEMENT>* dx;
  float* parts;  // a row for each block; null if the weight needs no gradient
  float eps, offset;
};

struct Shape {
  Rows rows;
  Strides dx, x, dy, d_total;
};

// A thread's chunks of one row, with zeros beyond the tensor's end.
struct Share {
  Chunk<ELEMENT> x[CHUNKS] = {};
  Chunk<OUTPUT> dy[CHUNKS] = {};

  __device__ Share(const Call& call, const Shape& shape, u32 row, u32 lane) {
    const u32 end = row < shape.rows.count ? shape.rows.chunks : 0;
    const Index at = shape.rows.grid.at(row);
    const u64 x_at = shape.x.to(at), dy_at = shape.dy.to(at);
#pragma unroll
    for (u32 c = 0, column = lane; c < CHUNKS; ++c, column += shape.rows.lanes.value) {
      if (column < end) x[c] = load(call.x + x_at + column), dy[c] = load(call.dy + dy_at + column);
    }
  }
};

// Brings a later row to L2, which takes no registers. A line has 128 bytes, so one thread in eight asks.
__device__ inline void prefetch(const Call& call, const Shape& shape, u32 row, u32 lane) {
  if (row >= shape.rows.count || lane % 8) return;
  const Index at = shape.rows.grid.at(row);
#pragma unroll
  for (u32 c = 0, column = lane; c < CHUNKS; ++c, column += shape.rows.lanes.value) {
    if (column >= shape.rows.chunks) break;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(call.x + shape.x.to(at) + column));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(call.dy + shape.dy.to(at) + column));
  }
}

// The same chunk, given a zero that the compiler can't see through. It then unpacks the chunk again instead of
// keeping its floats, which would spill wherever registers are short.
template <class Type>
__device__ inline Chunk<Type> afresh(Chunk<Type> chunk, u32 zero) {
  if constexpr (Type::PER_WORD > 1 && (!AHEAD || RESIDUAL)) {
#pragma unroll
    for (int i = 0; i < Chunk<Type>::WORDS; ++i) asm("xor.b32 %0, %0, %1;" : "+r"(chunk.words[i]) : "r"(zero));
  }
  return chunk;
}

extern "C" __global__ void __maxnreg__(REGISTERS) rms_norm_backward(const Call call, const Shape shape) {
  __shared__ float shared[2][2][MOST_WARPS];  // two take turns, so that one barrier a row is enough
  __shared__ float staged[MOST_THREADS * CHUNK];
  const Rows& rows = shape.rows;
  u32 group = threadIdx.x;
  const u32 lanes = rows.lanes.value, lane = rows.lanes.split(group), width = rows.chunks * CHUNK;
  const u32 step = gridDim.x * rows.groups;
  const float share = __fdividef(1, width);
  await_inputs();

  Chunk<WEIGHT> weight[CHUNKS] = {};
#pragma unroll
  for (u32 c = 0, column = lane; c < CHUNKS; ++c, column += lanes) {
    if (WEIGHTED && column < rows.chunks) weight[c] = load(call.weight + column);
  }
  Floats d_weight[CHUNKS] = {};
  Share next(call, shape, blockIdx.x * rows.groups + group, lane);
  for (u32 first = blockIdx.x * rows.groups, turn = 0; first < rows.count; first += step, turn ^= 1) {
    const u32 row = first + group, end = row < rows.count ? rows.chunks : 0, zero = first >> 31;
    const Index at = rows.grid.at(row);
    const Share own = next;
    Chunk<ELEMENT> d_total[CHUNKS] = {};
#pragma unroll
    for (u32 c = 0, column = lane; c < CHUNKS; ++c, column += lanes) {
      if (RESIDUAL && column < end) d_total[c] = load(call.d_total + shape.d_total.to(at) + column);
    }
    if (AHEAD) next = Share(call, shape, row + step, lane);
    if (AHEAD && !RESIDUAL) prefetch(call, shape, row + 2 * step, lane);

    float sums[2] = {};
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      const Floats x = own.x[c].floats(), dy = own.dy[c].floats();
      const Floats factor = factor_of(afresh(weight[c], zero), call.offset);
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) sums[0] += x[i] * x[i], sums[1] += dy[i] * factor[i] * x[i];
    }
    sum_in_group(sums, group, lanes, shared[turn]);
    // In autograd's order, so that it overflows where the baseline does.
    const float scale = rsqrtf(sums[0] * share + call.eps), slope = -sums[1] * (scale * scale * scale) * share;

    const u64 dx_at = shape.dx.to(at);
#pragma unroll
    for (u32 c = 0, column = lane; c < CHUNKS; ++c, column += lanes) {
      if (column >= end) continue;
      const Floats x = afresh(own.x[c], zero).floats(), dy = afresh(own.dy[c], zero).floats();
      // Another zero, or the factors would be kept from above.
      const Floats factor = factor_of(afresh(weight[c], end >> 31), call.offset), direct = d_total[c].floats();
      Floats dx;
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) {
        dx[i] = dy[i] * factor[i] * scale + slope * x[i];
        if (RESIDUAL) dx[i] += direct[i];
        d_weight[c][i] += dy[i] * (x[i] * scale);
      }
      store(call.dx + dx_at + column, dx);
    }
    if (!AHEAD) next = Share(call, shape, row + step, lane);
  }

  if (!WEIGHTED || !call.parts) return;
  const u32 span = lanes * CHUNK;  // the columns that a group holds in one chunk of each thread
#pragma unroll
  for (u32 c = 0; c < CHUNKS; ++c) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) staged[threadIdx.x * CHUNK + i] = d_weight[c][i];
    __syncthreads();
#pragma unroll 1
    for (u32 column = threadIdx.x; column < span && c * span + column < width; column += blockDim.x) {
      float sum = 0;
#pragma unroll 1
      for (u32 other = 0; other < rows.groups; ++other) sum += staged[other * span + column];
      call.parts[blockIdx.x * width + c * span + column] = sum;
    }
    __syncthreads();
  }
}

struct Sum {
  const float* parts;
  WEIGHT::Bits* d_weight;
};

struct SumShape {
  u32 parts, width;
};

// A block of 32 warps takes 32 columns.
extern "C" __global__ void __launch_bounds__(1024) rms_norm_sum_parts(const Sum call, const SumShape shape) {
  __shared__ float sums[32][33];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, first = blockIdx.x * 32;
  await_inputs();
  float sum = 0;
  for (u32 start = warp; start < shape.parts && first + lane < shape.width; start += 16 * 32) {
    float values[16];  // all in flight at once
#pragma unroll
    for (u32 i = 0, part = start; i < 16; ++i, part += 32) {
      values[i] = part < shape.parts ? call.parts[part * shape.width + first + lane] : 0;
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) sum += values[i];
  }
  sums[warp][lane] = sum;
  __syncthreads();
  const float total[2] = {sum_of_lanes<32>(sums[lane][warp]), 0};
  if (lane == 0 && first + warp < shape.width) call.d_weight[first + warp] = WEIGHT::pack(total);
}
