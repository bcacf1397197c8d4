// Top-k by one block for each row, which it holds in registers.
//
// A bound that at least k elements reach comes from the threads' maxima. If more reach it than there is room to sort,
// radix selection raises it. A row too long for the registers comes with levels of maxima (see maxima.cu): the block
// takes the top k of the last level, then of those k segments of the level below, and so on down to the row itself.
//
// The host defines ELEMENT, ITEMS, LEVELS (how many there may be), and UNUSED_BITS (at the end of an element's key).
// Its dynamic shared memory holds the histogram, two lists of `room` candidates, and k segments' numbers.

#include "histogram.cuh"
#include "share.cuh"
#include "sort.cuh"

struct Level {
  const Bits* data;
  long long stride;
  u32 cols;
};

struct Levels {
  Level at[LEVELS];  // the input, then its maxima, then theirs
};

// Each warp vouches for its part of the k: that many of its lanes have a maximum which reaches the bound.
__device__ Range bound(const Share& share, Notes& notes, u32 k) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const u32 sorted = sort_lanes<32>(share.largest_key());
  if (lane == 0) notes.highs[warp] = sorted;
  if (lane * warps < k && k <= (lane + 1) * warps) notes.lows[warp] = sorted;
  __syncthreads();
  const Range range = notes.widest();
  return {k <= blockDim.x ? range.low : 0, range.high};
}

__device__ u32 marks_from(const u32 (&keys)[ITEMS], u32 low) {
  u32 marks = 0;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (keys[item] >= low) marks |= 1u << item;
  }
  return marks;
}

// Marks between k and `room` elements, among which are the top k.
template <typename IndexAt>
__device__ u32 select(const Share& share, Histogram histogram, Range range, u32 k, u32 room, u32 cols,
                      IndexAt index_at) {
  u32 keys[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) keys[item] = key_of(share.values[item]) >> UNUSED_BITS;
  range = histogram.narrow(keys, {range.low >> UNUSED_BITS, range.high >> UNUSED_BITS}, k, room);
  if (range.above + range.inside <= room) return marks_from(keys, range.low);

  // Too many equal the k-th, so select among those by index.
  u32 larger_ones = 0;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (keys[item] > range.low) larger_ones |= 1u << item;
    keys[item] = keys[item] == range.low ? ~index_at(share.position(item)) : 0;
  }
  range = histogram.narrow(keys, {~(cols - 1), ~0u, range.above}, k, room);
  return larger_ones | marks_from(keys, range.low);
}

extern "C" __global__ void __launch_bounds__(1024)
    topk_radix(const __grid_constant__ Levels levels, Bits* values, long long* indices, u32 last, u32 shift, u32 k,
               u32 room, bool by_vectors) {
  __shared__ Notes notes;
  extern __shared__ uint4 bins[];
  u64* const list = reinterpret_cast<u64*>(bins + blockDim.x + 1);
  u32* const segments = reinterpret_cast<u32*>(list + 2 * room);
  const Histogram histogram{bins, notes};

  Share share;
  share.thread = threadIdx.x, share.threads = blockDim.x;
  Range range;
  for (u32 level = LEVELS > 1 ? last : 0;; --level) {
    const Row row{levels.at[level].data + blockIdx.x * levels.at[level].stride, levels.at[level].cols};
    const bool is_whole = LEVELS == 1 || level == last;
    auto index_at = [&](u32 position) {
      if (is_whole) return position;
      // Positions past the k segments get indices past the row's end, all different.
      const u32 segment = position >> shift;
      if (segment >= k) return 0xc0000000 + position;
      return (segments[segment] << shift) + (position & ((1u << shift) - 1)) - row.skew();
    };
    // Lists the marked elements if they fit, in any order, and returns how many they are.
    auto offer = [&](u32 marks) {
      const u32 offered = __popc(marks);
      u32 slot = marks ? atomicAdd(&notes.count, offered) : 0;
      if (slot + offered > room) marks = 0;
      while (marks) list[slot++] = index_at(share.position(take(marks)));
      __syncthreads();
      return notes.count;
    };

    asm volatile("" : "+r"(share.threads));  // or every item's position is kept from level to level, and spilled
    if (threadIdx.x == 0) notes.count = 0;
    if (is_whole) {
      share.load(row, by_vectors);
      range = bound(share, notes, k);
    } else {
      __syncthreads();
      share.gather(row, index_at);
    }

    u32 count = range.low ? offer(share.reaching(range.low)) : ~0u;
    if (count > room) {
      __syncthreads();
      if (threadIdx.x == 0) notes.count = 0;
      count = offer(select(share, histogram, range, k, room, row.cols, index_at));
    }
    const u64* const sorted = sort_candidates(row, list, list + room, count, histogram);

    if (LEVELS == 1 || level == 0) {
#pragma unroll 1
      for (u32 rank = threadIdx.x; rank < k; rank += blockDim.x) {
        const u32 index = index_in(sorted[rank]);
        values[u64(blockIdx.x) * k + rank] = row.bits(index);
        indices[u64(blockIdx.x) * k + rank] = index;
      }
      return;
    }
#pragma unroll 1
    for (u32 rank = threadIdx.x; rank < k; rank += blockDim.x) segments[rank] = index_in(sorted[rank]);
    range = {key_in(sorted[k - 1]), key_in(sorted[0])};
  }
}
