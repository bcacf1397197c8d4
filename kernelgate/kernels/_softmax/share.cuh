// What one thread holds of a row, in registers, between reading it once and writing it once.
//
// A row is cut into chunks of LANES * VECTORS 16-byte vectors, each for a group of LANES lanes. So the distance between
// a thread's vectors is a constant, and one compiled kernel serves any number of warps and blocks.
//
// The host defines LANES, VECTORS, RAGGED (a row may start or end inside a vector) and REGISTERS (a thread's limit).

#include "formula.cuh"

constexpr int CHUNK = LANES * VECTORS;
constexpr int LINE = LANES < 8 ? LANES : 8;  // vectors in a cache line, or in one access of a small group
constexpr int LOOSE = (2 * PER_VECTOR + LANES - 1) / LANES;

union Vector {
  uint4 whole;
  u32 words[4];
};

// Elements [begin, end), counted from the start of their first cache line so that an access covers whole lines.
struct Span {
  i64 origin;
  u32 begin, end;
  __device__ Span(i64 start, u32 size)
      : origin(RAGGED ? start & -(LINE * PER_VECTOR) : start), begin(start - origin), end(begin + size) {}
};

// Written out, since the compiler splits the store in four when it can't prove a ragged row's alignment.
__device__ inline void store(uint4* to, uint4 value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(__cvta_generic_to_global(to)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

class Share {
 public:
  // Reads one of the span's chunks.
  __device__ Share(const Tensors& tensors, Span span, int chunk, int chunks) : out(tensors.out + span.origin) {
    const int lane = threadIdx.x % LANES;
    const int first = (span.begin + PER_VECTOR - 1) / PER_VECTOR, last = span.end / PER_VECTOR;  // the whole vectors
    at = chunk * CHUNK + lane, left = last - at;
    // The lanes before the row's start take its last vectors, or a row that just fills its chunks would need another.
    wrap = RAGGED && at < first ? chunks * CHUNK : 0;

#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      for (int in = 0; in < INPUTS; ++in) {
        const uint4* const from = reinterpret_cast<const uint4*>(tensors.in[in] + span.origin) + at;
        held[in][v].whole = has(v) ? __ldg(from + offset(v)) : uint4{NOTHING, NOTHING, NOTHING, NOTHING};
      }
    }

    // The few elements before the first whole vector and after the last go one to a lane.
#pragma unroll
    for (int i = 0; i < LOOSE; ++i) {
      const int slot = lane + i * LANES;
      const int element = ((slot < PER_VECTOR ? first : max(first, last)) - 1) * PER_VECTOR + slot;
      loose_at[i] = RAGGED && chunk == 0 && element >= (int)span.begin && element < (int)span.end ? element : -1;
      for (int in = 0; in < INPUTS; ++in) {
        loose[in][i] = loose_at[i] >= 0 ? __ldg(tensors.in[in] + span.origin + element) : NOTHING;
      }
    }
  }

  // Of the chunk. The whole warp calls this.
  __device__ Summary summary() {
    const float top = BACKWARD ? 0 : max_of_lanes<LANES>(largest()), shift = finite(top);
    float sum = 0, first[PER_WORD], last[PER_WORD];
#pragma unroll
    for (int i = 0; RAGGED && i < LOOSE; ++i) sum += term(as_float(loose[0][i]), as_float(loose[INPUTS - 1][i]), shift);
    forget_addresses();
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      if (!has(v)) continue;
      for (int w = 0; w < 4; ++w) {
        ELEMENT::unpack(held[0][v].words[w], first), ELEMENT::unpack(held[INPUTS - 1][v].words[w], last);
        for (int i = 0; i < PER_WORD; ++i) sum += term(first[i], last[i], shift);
      }
    }
    return {top, sum_of_lanes<LANES>(sum)};
  }

  // The terms are worked out again: keeping them as floats would halve the bytes that an SM has in flight.
  __device__ void write(Summary row) {
    const Result result(row);
    forget_addresses();
    uint4* const to = reinterpret_cast<uint4*>(out) + at;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      if (!has(v)) continue;
      Vector results;
      for (int w = 0; w < 4; ++w) {
        // Or the compiler keeps the unpacked floats after all.
        for (int in = 0; in < INPUTS; ++in) asm volatile("" : "+r"(held[in][v].words[w]));
        float first[PER_WORD], last[PER_WORD];
        ELEMENT::unpack(held[0][v].words[w], first), ELEMENT::unpack(held[INPUTS - 1][v].words[w], last);
        for (int i = 0; i < PER_WORD; ++i) first[i] = result(first[i], last[i]);
        results.words[w] = ELEMENT::pack(first);
      }
      store(to + offset(v), results.whole);
    }
#pragma unroll
    for (int i = 0; i < LOOSE; ++i) {
      if (loose_at[i] >= 0) out[loose_at[i]] = as_bits(result(as_float(loose[0][i]), as_float(loose[INPUTS - 1][i])));
    }
  }

 private:
  Bits* const out;
  int at, left, wrap;  // in vectors: the thread's place, from there to the row's end, and from there to its vector 0
  Vector held[INPUTS][VECTORS];
  int loose_at[LOOSE];
  u32 loose[INPUTS][LOOSE];

  __device__ int offset(int v) const { return v ? v * LANES : wrap; }
  __device__ bool has(int v) const { return offset(v) < left; }

  // Each vector's address and test cost less to work out again than to keep in registers.
  __device__ void forget_addresses() { asm volatile("" : "+r"(left), "+r"(at)::"memory"); }

  __device__ float largest() const {
    u32 word = NOTHING;
#pragma unroll
    for (int w = 0; w < 4 * VECTORS; ++w) word = ELEMENT::larger(word, held[0][w / 4].words[w % 4]);
    float values[PER_WORD];
    ELEMENT::unpack(word, values);
    float top = fmaxf(values[0], values[PER_WORD - 1]);
#pragma unroll
    for (int i = 0; i < LOOSE; ++i) top = fmaxf(top, as_float(loose[0][i]));
    return top;
  }
};
