// Top-k of short rows, each in the registers of LANES lanes of a warp, with k at most half of LANES.
//
// The k-th largest of the lanes' maxima is a bound that at least k elements reach, and seldom many more. Those are
// ranked by counting. The host defines ELEMENT, LANES and ITEMS.

#include "share.cuh"

constexpr int THREADS = 128, ROWS = THREADS / LANES;
constexpr int ROOM = 2 * LANES;  // for candidates

struct Result {
  Bits* values;
  long long* indices;

  __device__ void set(u32 rank, Row row, u64 entry) const {
    values[rank] = row.bits(index_in(entry));
    indices[rank] = index_in(entry);
  }
};

// For rows with too many candidates, as ties make: take the largest that is left, k times. Lane i returns the i-th.
__device__ u64 extract(const Share& share, u32 k) {
  u32 keys[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) keys[item] = key_of(share.values[item]);
  u64 kept = 0;
  for (u32 rank = 0; rank < k; ++rank) {
    u32 key = keys[0], chosen = 0;
#pragma unroll
    for (int item = 1; item < ITEMS; ++item) {
      if (keys[item] > key) key = keys[item], chosen = item;
    }
    const u64 offered = entry_of(key, share.position(chosen));
    u64 best = offered;
#pragma unroll
    for (int step = LANES / 2; step; step /= 2) best = max(best, __shfl_xor_sync(~0u, best, step));
    if (share.thread == rank) kept = best;
    if (best != offered) chosen = ITEMS;
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) keys[item] = item == chosen ? 0 : keys[item];
  }
  return kept;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    topk_warp(const Bits* x, Bits* values, long long* indices, long long rows, long long stride, u32 cols, u32 k,
              bool by_vectors) {
  // The spare pair puts the rows of one warp in different banks.
  __shared__ __align__(16) u64 lists[ROWS][ROOM + 2];
  u64* const list = lists[threadIdx.x / LANES];
  const u32 lane = threadIdx.x % LANES;

  // Lanes past the last row repeat it, since shuffles need the whole warp.
  const long long wanted = (long long)blockIdx.x * ROWS + threadIdx.x / LANES, number = min(wanted, rows - 1);
  const u32 written = wanted < rows ? k : 0;
  const Row row{x + number * stride, cols};
  const Result result{values + number * k, indices + number * k};

  Share share;
  share.thread = lane, share.threads = LANES;
  await_inputs();
  share.load(row, by_vectors);
  u32 marks = share.reaching(__shfl_sync(~0u, sort_lanes<LANES>(share.largest_key()), k - 1, LANES));
  u32 end = running_sum<LANES>(__popc(marks));
  const u32 count = __shfl_sync(~0u, end, LANES - 1, LANES);

  if (__any_sync(~0u, count > ROOM)) {
    const u64 entry = extract(share, k);
    if (lane < written) result.set(lane, row, entry);
    return;
  }

  while (marks) list[--end] = share.position(take(marks));
  __syncwarp();
  // Reading a candidate again, from L1, costs less than picking it out of the registers.
  list[lane] = lane < count ? row.entry(list[lane]) : 0;
  list[LANES + lane] = LANES + lane < count ? row.entry(list[LANES + lane]) : 0;
  __syncwarp();
  for (u32 slot = lane; slot < count; slot += LANES) {
    const u64 entry = list[slot];
    u32 rank = 0;
#pragma unroll 1
    for (u32 other = 0; other < count; other += 4) {
      const ulonglong2* const pairs = reinterpret_cast<const ulonglong2*>(list + other);
      for (int i = 0; i < 2; ++i) count_if_larger(rank, pairs[i].x, entry), count_if_larger(rank, pairs[i].y, entry);
    }
    if (rank < written) result.set(rank, row, entry);
  }
}
