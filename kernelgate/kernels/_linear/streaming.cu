// A few rows times a packed weight, at nearly the pace at which memory delivers the weight.
//
// A block takes some tiles of 16 output features, and goes over the columns in spans. Each of WARPS warps has a chunk
// of the span, and keeps that part of the input in registers while the tiles pass, so a block reads the input once.
// Decoding leaves those warps no time for anything else. Four helpers bring the weights into a ring in shared memory,
// each feature's span in one run, and add up the warps' sums in a fixed order.
//
// Besides what decode.cuh needs, the host defines WARPS, CHUNK (columns), SLOTS (in the ring), OCTETS (a block takes
// eight times as many rows) and RAGGED (the columns are a multiple of 8, but not of 128).

#include "decode.cuh"
#include "pipeline.cuh"

constexpr int TILE = 16, ROWS = 8 * OCTETS, HELPERS = 4, SPAN = WARPS * CHUNK;
constexpr int STEPS = CHUNK / 32;  // in a step, each of a quad's four lanes decodes eight weights of two features
constexpr int BLOCK_BYTES = BLOCK * BITS / 8, DATA_BYTES = SPAN * BITS / 8, SCALE_BYTES = SPAN / BLOCK;
constexpr int PIECE = RAGGED && BLOCK_BYTES % 16 ? 8 : 16;  // what a feature's weights are aligned to
// A feature's scales follow its weights. An odd number of vectors keeps eight features in different banks.
constexpr int PITCH = DATA_BYTES + SCALE_BYTES + 16;
static_assert(PITCH % 32 == 16);

struct Shared {
  Byte ring[SLOTS][TILE][PITCH];
  float4 sums[SLOTS][WARPS][OCTETS][32];
  Barrier filled[SLOTS], multiplied[SLOTS];
  float totals[64][OCTETS][32 * HELPERS];  // of earlier spans; the launch pays only for the tiles that a block has
};

// A chunk of the input, as the B operands of mma: a lane has eight columns of each step, for one row of each octet.
struct Input {
  uint4 held[OCTETS][STEPS];

  void load(const Half* x, int rows, int cols, int start, unsigned lane) {
    const int col = start + lane % 4 * 8;
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const int row = 8 * octet + lane / 4;
      const uint4* from = reinterpret_cast<const uint4*>(x + (long long)row * cols + col);
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        held[octet][step] = {};
        if (row < rows && col + (RAGGED ? step : step & ~3) * 32 < cols) held[octet][step] = __ldg(from + 4 * step);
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

// A warp's part of a slot, as one lane sees it. Its features are lane / 4 and the one eight further on: sides 0 and 1.
struct Chunk {
  static constexpr int BYTES = DATA_BYTES / WARPS, SCALE_WORDS = SCALE_BYTES / WARPS / 4;
  const Byte* slot;
  int warp;
  unsigned lane, blocks;  // `blocks` in a whole row

  unsigned word(int side, int index) const {
    return reinterpret_cast<const unsigned*>(slot + (lane / 4 + 8 * side) * PITCH)[index];
  }

  unsigned four_scales(int side, int index) const {
    const int at = DATA_BYTES / 4 + warp * SCALE_WORDS + index;
    return RAGGED ? __funnelshift_r(word(side, at), word(side, at + 1), lane / 4 * blocks * 8) : word(side, at);
  }

  // As a trained model's scales are. A quad's lanes share out the check.
  bool is_ordinary() const {
    unsigned marks = 0;
#pragma unroll
    for (int start = 0; start < SCALE_WORDS; start += 4) {
      const int index = (start + lane % 4) % SCALE_WORDS;
      marks |= mark_unusual(four_scales(0, index)) | mark_unusual(four_scales(1, index));
    }
    return !__any_sync(~0u, marks & 0x80808080);
  }

  // For an even step and the next, one in each half.
  Pair two_scales(int side, int step) const {
    if (BLOCK == 16) return permute(four_scales(side, step / 2), 0, lane & 2 ? 0x4341 : 0x4240);
    return permute(four_scales(side, step / 4), 0, step % 4 ? 0x4342 : 0x4140);
  }

  template <bool ORDINARY>
  void multiply(const Input& input, float4 (&sums)[OCTETS]) const {
    unsigned words[4];
    Pair scales[2];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (BITS == 4 && step % 2 == 0) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(shared_address(slot) + lane % 16 * PITCH + warp * BYTES + (step + lane / 16) * 16)
                     : "memory");
      }
      Pair a[2][4];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int middle = warp * BYTES / 4 + 6 * step + lane % 4 / 2 * 3 + 1;
        if (BITS == 4) decode(words[step % 2 * 2 + side], a[side]);
        if (BITS == 6) decode(word(side, middle + lane % 2 * 2 - 1), word(side, middle), lane % 2, a[side]);
        if (step % 2 == 0) scales[side] = two_scales(side, step);
#pragma unroll
        for (Pair& pair : a[side]) {
          pair = ORDINARY ? times(pair, repeat(factors(scales[side]), step % 2))
                          : scale_slowly(pair, scales[side] >> step % 2 * 16 & 255);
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

struct Problem {
  const Half* x;
  const Byte *data, *scales;
  const float* tensor_scale;
  const Half* bias;
  Half* out;
  int rows, features, cols;
  int first_row, first_feature, tiles;  // this block's

  int spans() const { return (cols + SPAN - 1u) / SPAN; }
  unsigned blocks() const { return (cols + BLOCK - 1u) / BLOCK; }
};

// A place in a block's work, which is the tiles of one span and then those of the next, and so in the ring.
struct Cursor {
  int span = 0, tile = 0, slot = 0, lap = 0;

  void advance(int tiles) {
    if (++tile == tiles) tile = 0, ++span;
    if (++slot == SLOTS) slot = 0, lap ^= 1;
  }
};

void multiply_chunks(const Problem& p, Shared& shared, int warp, unsigned lane) {
  for (Cursor at; at.span < p.spans();) {
    const int col = at.span * SPAN + warp * CHUNK;
    Input input;
    input.load(p.x + (long long)p.first_row * p.cols, p.rows - p.first_row, p.cols, col, lane);
    input.pair_as_the_weights_are();
#pragma unroll 1
    do {
      shared.filled[at.slot].wait(at.lap);
      float4 sums[OCTETS] = {};
      if (col < p.cols) {
        const Chunk chunk{shared.ring[at.slot][0], warp, lane, p.blocks()};
        if (__builtin_expect(chunk.is_ordinary(), true)) chunk.multiply<true>(input, sums);
        else chunk.multiply<false>(input, sums);
      }
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) shared.sums[at.slot][warp][octet][lane] = sums[octet];
      shared.multiplied[at.slot].arrive();
      at.advance(p.tiles);
    } while (at.tile);
  }
}

void fetch(const Problem& p, Shared& shared, Cursor at, int warp, unsigned lane) {
  const unsigned blocks = p.blocks(), row_bytes = blocks * BLOCK_BYTES;
  const unsigned byte = at.span * DATA_BYTES, block = at.span * SCALE_BYTES;
  Barrier& filled = shared.filled[at.slot];
#pragma unroll
  for (int i = 0; i < TILE / HELPERS; ++i) {
    const int own = i * HELPERS + warp;
    const unsigned long long feature = (unsigned)min(p.first_feature + at.tile * TILE + own, p.features - 1);
    Byte* const to = shared.ring[at.slot][own];
    // Past a row's end the scales and the input are zero, so the weights can be anything.
    copy_run<DATA_BYTES, PIECE>(to, p.data + feature * row_bytes + byte, row_bytes - byte, lane, filled);
    const int early = RAGGED ? feature * blocks % 4 : 0;  // a copy has to start on a word
    copy_in_pieces<SCALE_BYTES + 4 * RAGGED, 4>(to + DATA_BYTES, p.scales + feature * blocks + block - early,
                                                blocks - block + early, lane);
  }
  filled.arrive_when_copied();
}

// Each thread adds up one output of each octet, from the place where mma left it.
void fetch_and_add_up(const Problem& p, Shared& shared, int warp, unsigned lane) {
  Cursor asked;
#pragma unroll 1
  for (; asked.lap == 0 && asked.span < p.spans(); asked.advance(p.tiles)) {
    fetch(p, shared, asked, warp, lane);
    shared.filled[asked.slot].arrive();
  }
  const float factor = p.tensor_scale ? *p.tensor_scale : 1;
  const int thread = 32 * warp + lane, first_row = p.first_row + thread / 4 % 4 * 2 + thread % 2;
#pragma unroll 1
  for (Cursor at; at.span < p.spans(); at.advance(p.tiles), asked.advance(p.tiles)) {
    const int feature = p.first_feature + at.tile * TILE + thread / 16 + thread % 4 / 2 * 8;
    const bool is_final = at.span + 1 == p.spans() && feature < p.features;
    const Half bias = p.bias && is_final ? p.bias[feature] : 0;
    shared.multiplied[at.slot].wait(at.lap);
    if (asked.span < p.spans()) fetch(p, shared, asked, warp, lane);
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      float& kept = shared.totals[at.tile][octet][thread];
      float total = at.span ? kept : 0;
#pragma unroll
      for (int other = 0; other < WARPS; ++other) total += (&shared.sums[at.slot][other][octet][0].x)[thread];
      kept = total;
      const long long row = first_row + 8 * octet;
      total = total * (1 << LEFT_OVER) * factor + widen(bias);
      if (is_final && row < p.rows) p.out[row * p.features + feature] = narrow(total, 0);
    }
    shared.filled[at.slot].arrive();  // the slot's sums may be written again
  }
}

// The first tile goes to L2 while the kernel before this one ends. What that still writes goes there too, so nothing
// can be stale. More tiles would only delay the first.
void prefetch_weights(const Problem& p) {
#if __CUDA_ARCH__ >= 900
  const unsigned long long feature = p.first_feature + threadIdx.x;
  if (PIECE != 16 || threadIdx.x >= TILE || feature >= p.features) return;
  const unsigned row_bytes = p.blocks() * BLOCK_BYTES;
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               ::"l"(p.data + feature * row_bytes), "r"(min(row_bytes, DATA_BYTES)), "l"(read_once()));
  asm volatile("prefetch.global.L2 [%0];" ::"l"(p.scales + feature * p.blocks()));
#endif
}

extern "C" __global__ void __launch_bounds__(32 * (WARPS + HELPERS), 1)
    linear_streaming(const Half* x, const Byte* data, const Byte* scales, const float* tensor_scale, const Half* bias,
                     Half* out, int rows, int features, int cols, int most_tiles) {
  extern __shared__ __align__(128) Byte space[];
  Shared& shared = *reinterpret_cast<Shared*>(space);
  if (threadIdx.x < SLOTS) {
    shared.filled[threadIdx.x].open(2 * 32 * HELPERS);  // for a thread's copies, and for its adding up
    shared.multiplied[threadIdx.x].open(32 * WARPS);
  }

  // Blocks that share weights are neighbours, so that they run together and all but one find them in L2.
  const unsigned groups = (rows + ROWS - 1u) / ROWS, across = groups > 1 ? blockIdx.x / groups : blockIdx.x;
  const int first_row = (blockIdx.x - across * groups) * ROWS, first = across * most_tiles * TILE;
  const int tiles = min(most_tiles, (features - first + TILE - 1u) / TILE);
  const Problem problem{x, data, scales, tensor_scale, bias, out, rows, features, cols, first_row, first, tiles};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  prefetch_weights(problem);
  __syncthreads();
  await_inputs();
  if (warp >= HELPERS) multiply_chunks(problem, shared, warp - HELPERS, threadIdx.x % 32);
  else fetch_and_add_up(problem, shared, warp, threadIdx.x % 32);
}
