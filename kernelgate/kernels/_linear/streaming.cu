// A few rows times a packed weight, at the pace at which memory delivers the weight.
//
// A block takes some tiles of 16 output features, and its warps share out the columns in chunks. A warp keeps a
// chunk of the input in registers while it goes through the tiles, so a block reads the input once. Its weights come
// through a ring of its own in shared memory, and no warp waits for another until their sums are added at the end.
//
// Besides what decode.cuh needs, the host defines WARPS, CHUNK (columns), SLOTS (in a ring) and OCTETS (a block takes
// eight times as many rows). The columns are a multiple of 128, so that every copy is aligned.

#include "decode.cuh"

using Half = unsigned short;
using Byte = unsigned char;

constexpr int TILE = 16;
constexpr int STEPS = CHUNK / 32;  // in a step, each of a quad's four lanes decodes eight weights of two features
constexpr int DATA_BYTES = CHUNK * BITS / 8, SCALE_BYTES = CHUNK / BLOCK;
// A feature's scales follow its weights. An odd number of vectors keeps eight features in different banks.
constexpr int PITCH = (DATA_BYTES + SCALE_BYTES + 15) / 16 * 16 | 16;
constexpr int SLOT_BYTES = TILE * PITCH;

unsigned shared_address(const void* local) { return __cvta_generic_to_shared(local); }

void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Queues a tile's BYTES a feature, in pieces of PIECE. What lies past the end of a row becomes zero.
template <int BYTES, int PIECE>
void copy_tile(unsigned to, const Byte* matrix, unsigned row_bytes, unsigned first, unsigned chunk, unsigned lane) {
  constexpr int PIECES = BYTES / PIECE, ACROSS = PIECES % 8 == 0 ? 8 : PIECES % 4 == 0 ? 4 : 2, DOWN = 32 / ACROSS;
  const unsigned feature = lane / ACROSS, byte = lane % ACROSS * PIECE;
  unsigned long long read_once;
  asm("createpolicy.fractional.L2::" POLICY ".b64 %0;" : "=l"(read_once));
  to += feature * PITCH + byte;
  const unsigned col = chunk * BYTES + byte;
#pragma unroll
  for (int down = 0; down < TILE; down += DOWN) {
    const Byte* from = matrix + col + (unsigned long long)(first + feature + down) * row_bytes;
#pragma unroll
    for (int across = 0; across < BYTES; across += ACROSS * PIECE) {
      const int outside = col + across >= row_bytes;
      if (PIECE == 16) {
        asm volatile("{.reg .pred p; setp.ne.s32 p, %2, 0;"
                     "cp.async.cg.shared.global.L2::cache_hint" PREFETCH " [%0], [%1], 16, p, %3;}"
                     ::"r"(to + down * PITCH + across), "l"(from + across), "r"(outside), "l"(read_once) : "memory");
      } else {
        asm volatile("{.reg .pred p; setp.ne.s32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}"
                     ::"r"(to + down * PITCH + across), "l"(from + across), "r"(outside) : "memory");
      }
    }
  }
}

// A chunk of the input, as the B operands of mma: a lane has eight columns of each step, for one row of each octet.
struct Input {
  uint4 held[OCTETS][STEPS];

  void load(const Half* x, int rows, int cols, int chunk, unsigned lane) {
    const int col = chunk * CHUNK + lane % 4 * 8;
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const int row = 8 * octet + lane / 4;
      const uint4* from = reinterpret_cast<const uint4*>(x + (long long)row * cols + col);
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        held[octet][step] = {};
        if (row < rows && col + step / 4 * 128 < cols) held[octet][step] = __ldg(from + 4 * step);
      }
    }
  }

  void pair_as_the_weights_are() {
    if (PAIRS_ARE_NEIGHBOURS) return;
#pragma unroll
    for (int i = 0; i < OCTETS * STEPS; ++i) {
      uint4& v = held[i / STEPS][i % STEPS];
      v = {permute(v.x, v.z, 0x5410), permute(v.x, v.z, 0x7632), permute(v.y, v.w, 0x5410), permute(v.y, v.w, 0x7632)};
    }
  }
};

void mma(float4& sum, Pair a0, Pair a1, Pair a2, Pair a3, Pair b0, Pair b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." WIDE "." WIDE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      "{%0, %1, %2, %3};"
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// A slot as one lane sees it. Its features are lane / 4 and the one eight further on: side 0 and side 1.
struct Slot {
  const Byte* start;
  unsigned lane;
  unsigned scales[2][SCALE_BYTES / 4];

  unsigned word(int side, int index) const {
    return reinterpret_cast<const unsigned*>(start + (lane / 4 + 8 * side) * PITCH)[index];
  }

  // Says whether the scales are all small enough to be folded into one multiplication, as a trained model's are.
  bool read_scales() {
    unsigned all = 0;
#pragma unroll
    for (int i = 0; i < SCALE_BYTES / 2; ++i) all |= scales[i % 2][i / 2] = word(i % 2, DATA_BYTES / 4 + i / 2);
    return BLOCK == 16 || !__any_sync(~0u, all & 0x80808080);
  }

  // For an even step and the next.
  Pair factors(int side, int step) const {
    if (BLOCK == 16) return e4m3_factors(permute(scales[side][step / 2], 0, lane & 2 ? 0x4341 : 0x4240));
    return e8m0_factors(permute(scales[side][step / 4], 0, step % 4 ? 0x4342 : 0x4140));
  }

  template <bool ORDINARY>
  void multiply(const Input& input, float4 (&sums)[OCTETS]) const {
    unsigned words[4];
    Pair factor[2];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (BITS == 4 && step % 2 == 0) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(shared_address(start) + lane % 16 * PITCH + (step + lane / 16) * 16) : "memory");
      }
      Pair a[2][4];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int middle = 6 * step + lane % 4 / 2 * 3 + 1;
        if (BITS == 4) decode(words[step % 2 * 2 + side], a[side]);
        if (BITS == 6) decode(word(side, middle + lane % 2 * 2 - 1), word(side, middle), lane % 2, a[side]);
        if (ORDINARY && step % 2 == 0) factor[side] = factors(side, step);
#pragma unroll
        for (Pair& pair : a[side]) {
          pair = ORDINARY ? times(pair, repeat(factor[side], step % 2))
                          : scale_slowly(pair, scales[side][step / 4] >> step % 4 * 8 & 255);
        }
      }
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) {
        const uint4 b = input.held[octet][step];
        mma(sums[octet], a[0][0], a[1][0], a[0][1], a[1][1], b.x, b.y);
        mma(sums[octet], a[0][2], a[1][2], a[0][3], a[1][3], b.z, b.w);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT)
    linear_streaming(const Half* x, const Byte* data, const Byte* scales, const float* tensor_scale, const Half* bias,
                     Half* __restrict__ out, int rows, int features, int cols, int tiles) {
  extern __shared__ __align__(16) Byte shared[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const unsigned lane = threadIdx.x % 32;
  Byte* const ring = shared + warp * SLOTS * SLOT_BYTES;
  float4* const partials = reinterpret_cast<float4*>(shared + WARPS * SLOTS * SLOT_BYTES);  // [tile][octet][warp][lane]

  // Blocks that share weights are neighbours, so that they run together and all but one find them in L2.
  const unsigned groups = (rows + 8 * OCTETS - 1u) / (8 * OCTETS), across = groups > 1 ? blockIdx.x / groups : blockIdx.x;
  const int first_row = (blockIdx.x - across * groups) * 8 * OCTETS, first = across * tiles * TILE;
  const int data_bytes = cols / 8 * BITS, scale_bytes = cols / BLOCK, chunks = (cols + CHUNK - 1) / CHUNK;
  const int own_features = min(tiles * TILE, features - first), own_rows = rows - first_row;
  x += (long long)first_row * cols, out += (long long)first_row * features + first;

  int next_chunk = warp, next_feature = 0;
  auto fetch = [&](int slot) {
    if (next_chunk < chunks) {
      const unsigned to = shared_address(ring) + slot * SLOT_BYTES;
      const int from = min(first + next_feature, features - TILE);  // a last, partial tile overlaps the one before
      copy_tile<DATA_BYTES, 16>(to, data, data_bytes, from, next_chunk, lane);
      copy_tile<SCALE_BYTES, 4>(to + DATA_BYTES, scales, scale_bytes, from, next_chunk, lane);
      next_feature += TILE;
      if (next_feature >= own_features) next_feature = 0, next_chunk += WARPS;
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

#pragma unroll 1
  for (int slot = 0; slot < AHEAD; ++slot) fetch(slot);
  // What the end needs is asked for now, or it would be a last wait for memory.
  if (tensor_scale && threadIdx.x == 0) prefetch(tensor_scale);
  if (bias && threadIdx.x < own_features) prefetch(bias + first + threadIdx.x);

  for (int chunk = warp, at = 0; chunk < chunks; chunk += WARPS) {
    Input input;
    input.load(x, own_rows, cols, chunk, lane);
    // Replies come roughly in order, so the input is asked for before the rest of the ring.
#pragma unroll 1
    for (int slot = AHEAD; slot < SLOTS && chunk == warp; ++slot) fetch(slot);
    input.pair_as_the_weights_are();
#pragma unroll 1
    for (int tile = 0; tile * TILE < own_features; ++tile, at = at + 1 == SLOTS ? 0 : at + 1) {
      float4* const kept = partials + tile * OCTETS * WARPS * 32 + threadIdx.x;
      float4 sums[OCTETS];
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) sums[octet] = chunk == warp ? float4{} : kept[octet * WARPS * 32];
      asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 1) : "memory");
      __syncwarp();
      Slot slot{ring + at * SLOT_BYTES, lane};
#if !SKIP
      if (__builtin_expect(slot.read_scales(), true)) slot.multiply<true>(input, sums);
      else slot.multiply<false>(input, sums);
#else
      for (int i = 0; i < OCTETS * STEPS; ++i) sums[0].x += __uint_as_float(input.held[i / STEPS][i % STEPS].x);
#endif
      __syncwarp();
      fetch(at);
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) kept[octet * WARPS * 32] = sums[octet];
    }
  }
  __syncthreads();

  for (int part = warp; part / OCTETS * TILE < own_features; part += WARPS) {
    const int tile_start = part / OCTETS * TILE, feature = min(tile_start, own_features - TILE) + lane / 4;
    const int row = part % OCTETS * 8 + lane % 4 * 2;
    if (row >= own_rows) continue;
    const float factor = tensor_scale ? *tensor_scale : 1;
    const Half added[2] = {bias ? bias[first + feature] : Half(), bias ? bias[first + feature + 8] : Half()};
    float total[4] = {};
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      if (other >= chunks) continue;
      const float4 sum = partials[(part * WARPS + other) * 32 + lane];
      total[0] += sum.x, total[1] += sum.y, total[2] += sum.z, total[3] += sum.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int f = feature + i / 2 * 8, r = row + i % 2;
      const float value = total[i] * (1 << LEFT_OVER) * factor + widen(added[i / 2]);
      if (f >= tile_start && r < own_rows) out[(long long)r * features + f] = narrow(value, 0);
    }
  }
}
