// A block's histogram, and radix selection with it among keys in the threads' registers.

#include "order.cuh"

// The key that is sought lies in [low, high]. `above` keys are larger than that, and `inside` are within it.
struct alignas(16) Range {
  u32 low, high, above, inside;
};

// What a block's warps tell each other.
struct Notes {
  u32 lows[32], highs[32], totals[32];  // one for each warp
  Range found;
  u32 count;

  // After a barrier, the least of the lows and the greatest of the highs.
  __device__ Range widest() const {
    const u32 lane = threadIdx.x % 32;
    const bool is_used = lane < blockDim.x / 32;
    return {__reduce_min_sync(~0u, is_used ? lows[lane] : ~0u), __reduce_max_sync(~0u, is_used ? highs[lane] : 0)};
  }
};

// Each thread owns four neighbouring bins. One more, never read, takes what isn't counted, which saves a branch.
struct Histogram {
  uint4* owned;
  Notes& notes;

  __device__ u32 size() const { return 4 * blockDim.x; }
  __device__ u32& operator[](u32 bin) const { return reinterpret_cast<u32*>(owned)[bin]; }
  __device__ uint4& own() const { return owned[threadIdx.x]; }

  // The sum of the bins before the thread's own, given the sum of those. It has a barrier.
  __device__ u32 before(u32 sum) const {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, through = running_sum<32>(sum);
    if (lane == 31) notes.totals[warp] = through;
    __syncthreads();
    return __reduce_add_sync(~0u, lane < warp ? notes.totals[lane] : 0) + through - sum;
  }

  // Narrows the range round the k-th largest key, until at most `room` keys reach it or it is one key wide.
  // The digit is taken from a key's distance below `high`, so no bins go to leading bits that all the keys share.
  __device__ Range narrow(const u32 (&keys)[ITEMS], Range range, u32 k, u32 room) const {
    const int digit_bits = 31 - __clz(size());
    do {
      own() = {0, 0, 0, 0};
      __syncthreads();
      const u32 span = range.high - range.low, shift = max(0, 32 - __clz(span) - digit_bits);
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        const u32 distance = range.high - keys[item];
        atomicAdd(&(*this)[distance <= span ? distance >> shift : size()], 1);
      }
      __syncthreads();

      const uint4 four = own();
      const u32 counts[] = {four.x, four.y, four.z, four.w}, sum = four.x + four.y + four.z + four.w;
      u32 above = range.above + before(sum);
      if (above < k && k <= above + sum) {
        u32 bin = 0, inside = counts[0];
#pragma unroll
        for (int next = 1; next < 4; ++next) {
          if (above + inside < k) above += inside, inside = counts[next], bin = next;
        }
        const u32 nearest = (4 * threadIdx.x + bin) << shift, furthest = min(span, nearest + ((1u << shift) - 1));
        notes.found = {range.high - furthest, range.high - nearest, above, inside};
      }
      __syncthreads();
      range = notes.found;
    } while (range.above + range.inside > room && range.low < range.high);
    return range;
  }
};
