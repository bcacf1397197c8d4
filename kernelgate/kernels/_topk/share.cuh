// A thread's share of a row, in registers: ITEMS elements, at most 32, so that one word can mark any of them.

#include "order.cuh"

struct Share {
  float values[ITEMS];
  u32 thread, threads;  // among those that hold the row
  u32 run_mask;         // neighbouring elements come in runs of this many and one

  __device__ u32 position(u32 item) const {
    return (item & ~run_mask) * threads + thread * (run_mask + 1) + (item & run_mask);
  }

  // `by_vectors` needs rows that start and end on 16-byte boundaries.
  __device__ void load(Row row, bool by_vectors) {
    if (!by_vectors) return gather(row, [](u32 position) { return position; });
    run_mask = PER_VECTOR - 1;
    uint4 held[ITEMS / PER_VECTOR];
#pragma unroll
    for (int v = 0; v < ITEMS / PER_VECTOR; ++v) {
      const u32 vector = v * threads + thread;
      held[v] = {EMPTY, EMPTY, EMPTY, EMPTY};
      if (vector < row.cols / PER_VECTOR) held[v] = __ldg(reinterpret_cast<const uint4*>(row.data) + vector);
    }
#pragma unroll
    for (int v = 0; v < ITEMS / PER_VECTOR; ++v) {
      const u32 words[] = {held[v].x, held[v].y, held[v].z, held[v].w};
      for (int w = 0; w < 4; ++w) ELEMENT::unpack(words[w], values + v * PER_VECTOR + w * PER_WORD);
    }
  }

  template <typename IndexAt>
  __device__ void gather(Row row, IndexAt index_at) {
    run_mask = 0;
    u32 held[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) held[item] = row.bits(index_at(position(item)));
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) values[item] = as_float(held[item]);
  }

  __device__ u32 largest_key() const {
    float largest = values[0];
#pragma unroll
    for (int item = 1; item < ITEMS; ++item) largest = larger(largest, values[item]);
    return key_of(largest);
  }

  // Marks the items whose key is at least `low`; or all of them, if that is NaN's.
  __device__ u32 reaching(u32 low) const {
    const float bound = value_of_key(low);
    u32 marks = 0;
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      if (!(values[item] < bound)) marks |= 1u << item;
    }
    return marks;
  }
};

// Removes a mark, and returns its item.
__device__ inline u32 take(u32& marks) {
  const u32 item = 31 - __clz(marks);
  marks ^= 1u << item;
  return item;
}
