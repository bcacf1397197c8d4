// Dozens or hundreds of rows times a packed weight, on Hopper.
//
// wgmma takes its first operand from registers, so that is the weight: each of two warpgroups decodes 64 features, and
// multiplies them by ROWS rows of the input in shared memory. A lane has 32 neighbouring weights of each step of 128
// columns, paired as they are quickest to decode. So a first kernel arranges the input's columns to match, in tiles
// that one bulk copy can move. If there are too few tiles for the SMs, blocks share the columns, and a third kernel
// adds their sums up in order.
//
// Besides what decode.cuh needs, the host defines ROWS and STAGES.

#include "../_cuda/products.cuh"
#include "decode.cuh"

constexpr int FEATURES = 128, STEP = 128, WARPS = 8, FETCHERS = 64;
constexpr int LINE = 128, PANEL = ROWS * LINE;  // bytes: half a step of one row, and of all
constexpr int DATA_BYTES = STEP * BITS / 8, SCALE_BYTES = STEP / BLOCK;  // of one feature in a step
constexpr int DATA = 2 * PANEL, SCALES = DATA + FEATURES * DATA_BYTES;   // where they start in a stage
constexpr int STAGE = (SCALES + FEATURES * SCALE_BYTES + 1023) / 1024 * 1024;
constexpr int WORDS = DATA_BYTES / 16;  // that a lane has of one feature
constexpr bool CROWDED = ROWS > 128;    // the sums need the registers that the fetching warpgroup can spare

struct Addresses {
  const Half* x;
  char* arranged;
  const char *data, *scales;
  const float* tensor_scale;
  const Half* bias;
  float* partials;
  Half* out;
};

struct Sizes {
  int rows, features, steps, splits;

  int row_tiles() const { return (rows + ROWS - 1) / ROWS; }
};

// A thread moves 32 columns of one row: eight for each lane of a quad.
extern "C" __global__ void __launch_bounds__(128) linear_arrange(const Addresses at, const Sizes size) {
  const u32 thread = blockIdx.x * 128 + threadIdx.x, word = thread % 4, line = thread / 4 % ROWS;
  const u32 stage = thread / 4 / ROWS, step = stage % size.steps, row = stage / size.steps * ROWS + line;
  await_inputs();
  if (stage >= size.row_tiles() * size.steps) return;
  uint4 v[4] = {};
  const uint4* const from = reinterpret_cast<const uint4*>(at.x + ((i64)row * size.steps + step) * STEP) + word;
#pragma unroll
  for (int lane = 0; lane < 4 && row < size.rows; ++lane) v[lane] = from[4 * lane];
  uint4* const to = reinterpret_cast<uint4*>(at.arranged + (2ll * stage + word / 2) * PANEL + line * LINE);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const auto pair = [j](uint4 v) { return permute(j < 2 ? v.x : v.y, j < 2 ? v.z : v.w, j % 2 ? 0x7632 : 0x5410); };
    to[(word % 2 * 4 + j) ^ line % 8] = {pair(v[0]), pair(v[1]), pair(v[2]), pair(v[3])};
  }
}

#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PRODUCT(COUNT, SUMS, A, B, ...)                                                                         \
  void product(float (&s)[COUNT / 2], const Pair (&a)[4], u64 b) {                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #COUNT "k16.f32." WIDE "." WIDE " {" SUMS "}, {" A "}, " B \
                 ", 1, 1, 1, 0;" : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));           \
  }

// s += a × b, over 16 columns.
PRODUCT(16, SUMS_16, "%8, %9, %10, %11", "%12", BIND_4(s, 0), BIND_4(s, 4))
PRODUCT(32, SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15", "%16, %17, %18, %19", "%20", BIND_16(s, 0))
PRODUCT(64, SUMS_0, "%32, %33, %34, %35", "%36", BIND_32(s, 0))
PRODUCT(128, SUMS_0 ", " SUMS_1, "%64, %65, %66, %67", "%68", BIND_32(s, 0), BIND_32(s, 32))
PRODUCT(192, SUMS_0 ", " SUMS_1 ", " SUMS_2, "%96, %97, %98, %99", "%100",
        BIND_32(s, 0), BIND_32(s, 32), BIND_32(s, 64))
PRODUCT(256, SUMS_0 ", " SUMS_1 ", " SUMS_2 ", " SUMS_3, "%128, %129, %130, %131", "%132",
        BIND_32(s, 0), BIND_32(s, 32), BIND_32(s, 64), BIND_32(s, 96))

// A place in the ring of stages. A stage is `full` once it is loaded, and `free` once every lane has used it.
struct Ring {
  u32 base, index = 0, parity = 0;

  u32 stage() const { return base + index * STAGE; }
  u32 full() const { return base + STAGES * STAGE + 8 * index; }
  u32 free() const { return full() + 8 * STAGES; }
  void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
};

// A block's part. Blocks that share weights are neighbours, so that all but one find them in L2.
struct Part {
  int row_tile, split, feature, first, end;

  Part(const Sizes& size) {
    const u32 rest = blockIdx.x / size.row_tiles();
    row_tile = blockIdx.x % size.row_tiles(), split = rest % size.splits, feature = rest / size.splits * FEATURES;
    first = split * size.steps / size.splits, end = (split + 1) * size.steps / size.splits;
  }
};

void fetch_input(const Addresses& at, const Sizes& size, const Part& part, Ring ring) {
  await_earlier_kernels();
#pragma unroll 1
  for (int step = part.first; step < part.end; ++step, ring.advance()) {
    barrier_wait(ring.free(), ring.parity ^ 1);
    barrier_expect(ring.full(), DATA);
    const char* const from = at.arranged + ((i64)part.row_tile * size.steps + step) * DATA;
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(ring.stage()), "l"(from), "n"(DATA), "r"(ring.full()) : "memory");
  }
}

// This needn't wait: the arranging kernel lets this one start only when all before it have ended.
void fetch_weights(const Addresses& at, const Sizes& size, const Part& part, Ring ring, int thread) {
  const u32 last = size.features - 1 - part.feature, steps = size.steps;  // later features repeat it
  const i64 before = (i64)part.feature * steps;
#pragma unroll 1
  for (int step = part.first; step < part.end; ++step, ring.advance()) {
    const char* const data = at.data + (before + step) * DATA_BYTES;
    const char* const scales = at.scales + (before + step) * SCALE_BYTES;
    barrier_wait(ring.free(), ring.parity ^ 1);
#pragma unroll
    for (u32 piece = thread, i = 0; i < FEATURES * WORDS / FETCHERS; ++i, piece += FETCHERS) {
      const u32 offset = min(piece / WORDS, last) * steps * DATA_BYTES + piece % WORDS * 16;
      asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;"
                   ::"r"(ring.stage() + DATA + 16 * piece), "l"(data + offset) : "memory");
    }
#pragma unroll
    for (u32 own = thread, i = 0; i < FEATURES / FETCHERS; ++i, own += FETCHERS) {
      asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;"
                   ::"r"(ring.stage() + SCALES + SCALE_BYTES * own),
                     "l"(scales + min(own, last) * steps * SCALE_BYTES), "n"(SCALE_BYTES) : "memory");
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(ring.full()) : "memory");
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A lane's 32 weights of two neighbouring features, which wgmma takes for rows that are eight apart.
struct Weights {
  u32 words[2][WORDS], scales[2];
  bool is_ordinary;

  Weights(const char* stage, int feature, int quarter) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const char* const data = stage + DATA + (feature + side) * DATA_BYTES + quarter * 4 * WORDS;
      if constexpr (BITS == 4) {
        const uint4 v = *reinterpret_cast<const uint4*>(data);
        words[side][0] = v.x, words[side][1] = v.y, words[side][2] = v.z, words[side][3] = v.w;
      } else {
#pragma unroll
        for (int i = 0; i < WORDS; i += 2) {
          const uint2 v = *reinterpret_cast<const uint2*>(data + 4 * i);
          words[side][i] = v.x, words[side][i + 1] = v.y;
        }
      }
      const char* const own = stage + SCALES + (feature + side) * SCALE_BYTES + quarter * (32 / BLOCK);
      scales[side] = BLOCK == 32 ? *reinterpret_cast<const unsigned char*>(own) : *reinterpret_cast<const Half*>(own);
    }
    is_ordinary = !__any_sync(~0u, mark_unusual(scales[0] | scales[1] << 16) & 0x80808080);
  }

  template <bool ORDINARY>
  void decode_half(int half, Pair (&a)[4][4]) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const u32 scale = BLOCK == 32 ? scales[side] : scales[side] >> 8 * half & 255;
      const Pair factor = factors(twice(scale));
      const u32* const own = words[side] + half * WORDS / 2;
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        Pair pairs[4];
        if constexpr (BITS == 4) decode(own[eight], pairs);
        else decode(own[2 * eight], own[1], eight, pairs);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          a[2 * eight + j / 2][j % 2 * 2 + side] = ORDINARY ? times(pairs[j], factor) : scale_slowly(pairs[j], scale);
        }
      }
    }
  }
};

// Two neighbouring features of one row.
struct Finish {
  float factor;
  float2 bias = {};

  Finish(const Addresses& at, int feature) : factor(at.tensor_scale ? *at.tensor_scale : 1) {
    if (at.bias) bias = {widen(at.bias[feature]), widen(at.bias[feature + 1])};
  }

  Pair operator()(float2 sums) const {
    return narrow(sums.x * (1 << LEFT_OVER) * factor + bias.x, sums.y * (1 << LEFT_OVER) * factor + bias.y);
  }
};

void multiply(const Addresses& at, const Sizes& size, const Part& part, Ring ring, const char* shared, int warp) {
  const int lane = threadIdx.x % 32, own = 16 * warp + lane / 4 * 2, feature = part.feature + own;
  const Finish finish(at, min(feature, size.features - 2));
  float sums[ROWS / 2] = {};
  Pair a[2][4][4];  // one half is decoded while the tensor cores read the other
  u32 previous = 0;
#pragma unroll 1
  for (int step = part.first; step < part.end; ++step, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    const Weights weights(shared + ring.index * STAGE, own, lane % 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (__builtin_expect(weights.is_ordinary, true)) weights.decode_half<true>(half, a[half]);
      else weights.decode_half<false>(half, a[half]);
      const u64 input = descriptor(ring.stage() + half * PANEL);
      products_begin();
#pragma unroll
      for (int i = 0; i < 4; ++i) product(sums, a[half][i], input + 2 * i);
      products_commit();
      await_products<1>();
      if (half == 0 && previous) barrier_arrive(previous);
    }
    previous = ring.free();
  }
  await_products<0>();
  settle(sums);

  if (feature >= size.features) return;
  const int first_row = part.row_tile * ROWS + lane % 4 * 2;
  const i64 start = (i64)first_row * size.features + feature;
  float* const partials = at.partials + (i64)part.split * size.rows * size.features + start;
#pragma unroll
  for (int i = 0; i < ROWS / 4; ++i) {
    const int down = i / 2 * 8 + i % 2;
    const float2 two{sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]};
    if (first_row + down >= size.rows) break;
    if (size.splits > 1) *reinterpret_cast<float2*>(partials + (i64)down * size.features) = two;
    else *reinterpret_cast<Pair*>(at.out + start + (i64)down * size.features) = finish(two);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1) linear_wgmma(const Addresses at, const Sizes size) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared)};
  if (threadIdx.x < STAGES) {
    const Ring stage{ring.base, threadIdx.x};
    barrier_init(stage.full(), 1 + FETCHERS);
    barrier_init(stage.free(), 32 * WARPS);
    show_to_tma();
  }
  const Part part(size);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  __syncthreads();
  admit_later_kernels();

  if (warp >= WARPS) {
    if constexpr (CROWDED) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    const int thread = threadIdx.x - 32 * WARPS;
    if (thread < FETCHERS) fetch_weights(at, size, part, ring, thread);
    else if (thread == FETCHERS) fetch_input(at, size, part, ring);
  } else {
    if constexpr (CROWDED) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    multiply(at, size, part, ring, shared, warp);
  }
}

extern "C" __global__ void __launch_bounds__(256) linear_add_up(const Addresses at, const Sizes size) {
  const i64 pairs = (i64)size.rows * size.features / 2, pair = blockIdx.x * 256ll + threadIdx.x;
  await_inputs();
  if (pair >= pairs) return;
  const Finish finish(at, pair % (size.features / 2) * 2);
  float2 total = {};
#pragma unroll 4
  for (int split = 0; split < size.splits; ++split) {
    const float2 two = __ldcg(reinterpret_cast<const float2*>(at.partials) + split * pairs + pair);
    total = {total.x + two.x, total.y + two.y};
  }
  reinterpret_cast<Pair*>(at.out)[pair] = finish(total);
}
