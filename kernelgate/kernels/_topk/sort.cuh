// Two sorts by a block, in shared memory, largest first. In both, an entry finds its place by counting larger ones.
// They move `count` entries between two buffers, each with room for a multiple of 32, and end with a barrier.

#include "histogram.cuh"

constexpr u32 FEW = 64;      // entries, which take one merge: less than a bucket sort's five barriers cost
constexpr u32 CROWDED = 64;  // entries in a bucket, where counting them starts to cost more than merging

// A binary search in a sorted run of 1 to `most` entries. `most` is a power of two, and at least 32.
__device__ inline u32 count_larger(const u64* run, u32 length, u32 most, u64 entry) {
  u32 passed = 0;
  auto advance = [&](u32 step) {
    const u32 next = min(passed + step, length);
    if ((run + next)[-1] > entry) passed = next;
  };
#pragma unroll 1
  for (u32 step = most; step > 32; step /= 2) advance(step);
#pragma unroll
  for (u32 step = 32; step; step /= 2) advance(step);
  return passed;
}

// Returns the buffer that holds the result. Each run of 32 is first read by the warp that wrote it, padded with zeros.
__device__ inline const u64* merge_sort(u64* from, u64* to, u32 count) {
  __syncwarp();
  for (u32 slot = threadIdx.x; slot < count; slot += blockDim.x) {
    const u64 entry = from[slot];
    const u32 start = slot / 32 * 32;
    u32 rank = 0;
#pragma unroll
    for (int other = 0; other < 32; other += 2) {
      const ulonglong2 pair = *reinterpret_cast<const ulonglong2*>(from + start + other);
      count_if_larger(rank, pair.x, entry), count_if_larger(rank, pair.y, entry);
    }
    to[start + rank] = entry;
  }
  __syncthreads();

  for (u32 run = 32; run < count; run *= 2) {
    u64* const runs = to;
    to = from, from = runs;
    for (u32 slot = threadIdx.x; slot < count; slot += blockDim.x) {
      const u64 entry = from[slot];
      const u32 other = (slot & -run) ^ run;
      const u32 ahead = other < count ? count_larger(from + other, min(run, count - other), run, entry) : 0;
      to[(slot & ~run) + ahead] = entry;
    }
    __syncthreads();
  }
  return to;
}

// The range of the entries' finite keys. It has a barrier.
__device__ inline Range finite_range(const u64* entries, u32 count, Notes& notes) {
  u32 low = ~0u, high = 0;
#pragma unroll 1
  for (u32 slot = threadIdx.x; slot < count; slot += blockDim.x) {
    const u32 key = key_in(entries[slot]);
    if (isfinite(value_of_key(key))) low = min(low, key), high = max(high, key);
  }
  low = __reduce_min_sync(~0u, low), high = __reduce_max_sync(~0u, high);
  if (threadIdx.x % 32 == 0) notes.lows[threadIdx.x / 32] = low, notes.highs[threadIdx.x / 32] = high;
  __syncthreads();
  return notes.widest();
}

// Sorts in place by buckets of equal width; or, if ties or an outlier crowd one of them, returns false.
__device__ inline bool bucket_sort(u64* entries, u64* spare, u32 count, Histogram buckets) {
  buckets.own() = {0, 0, 0, 0};
  const Range range = finite_range(entries, count, buckets.notes);
  const float top = value_of_key(range.high), scale = __fdividef(buckets.size(), top - value_of_key(range.low));
  // Each step keeps the order, and the conversion takes NaN and all that is negative to 0.
  auto bucket_of = [&](u64 entry) {
    return min(__float2uint_rz((top - value_of_key(key_in(entry))) * scale), buckets.size() - 1);
  };
#pragma unroll 1
  for (u32 slot = threadIdx.x; slot < count; slot += blockDim.x) atomicAdd(&buckets[bucket_of(entries[slot])], 1);
  __syncthreads();

  const uint4 four = buckets.own();
  const u32 first = buckets.before(four.x + four.y + four.z + four.w);
  buckets.own() = {first, first + four.x, first + four.x + four.y, first + four.x + four.y + four.z};
  if (__syncthreads_or(max(max(four.x, four.y), max(four.z, four.w)) > CROWDED)) return false;

#pragma unroll 1
  for (u32 slot = threadIdx.x; slot < count; slot += blockDim.x) {
    const u64 entry = entries[slot];
    spare[atomicAdd(&buckets[bucket_of(entry)], 1)] = entry;  // which leaves each bin at its bucket's end
  }
  __syncthreads();
#pragma unroll 1
  for (u32 slot = threadIdx.x; slot < count; slot += blockDim.x) {
    const u64 entry = spare[slot];
    const u32 bucket = bucket_of(entry), start = bucket ? buckets[bucket - 1] : 0, end = buckets[bucket];
    u32 rank = start;
#pragma unroll 1
    for (u32 other = start; other < end; ++other) count_if_larger(rank, spare[other], entry);
    entries[rank] = entry;
  }
  __syncthreads();
  return true;
}

// Turns a list of indices into their entries, sorts those, and returns the buffer that holds them.
__device__ inline const u64* sort_candidates(Row row, u64* list, u64* spare, u32 count, Histogram buckets) {
  // Reading a candidate again, from cache, costs less than picking it out of the registers.
#pragma unroll 1
  for (u32 slot = threadIdx.x; slot / 32 * 32 < count; slot += blockDim.x) {
    list[slot] = slot < count ? row.entry(list[slot]) : 0;
  }
  return count > FEW && bucket_sort(list, spare, count, buckets) ? list : merge_sort(list, spare, count);
}
