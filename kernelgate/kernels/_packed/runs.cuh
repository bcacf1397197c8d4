// A segment is one run of bytes wherever it lies, so merging and splitting are flat copies in which rows play no part.
//
// Each block takes a tile of a *source*. It can then load at once, even before the table of edges is made, and find
// where the bytes go while they are on their way. The table holds the bytes of a and of b before each segment:
// a0 b0 a1 b1 ... aS bS. Run r lies from edges[r] to edges[r + 2] in its own side, and edges[r + 1] later when merged.

#include "../_cuda/asynchronous.cuh"

// The table's kernel starts only when all earlier work is done, so nothing but the table needs this wait.
__device__ inline void await_edges() {
#if __CUDA_ARCH__ >= 900
  await_earlier_kernels();
#endif
}

__device__ inline void admit_copy() {
#if __CUDA_ARCH__ >= 900
  admit_later_kernels();
#endif
}

struct Side {
  const char* lengths;
  i64 stride, itemsize;
  i64 total;  // rows
  char* padding;
  i64 padding_bytes;

  // Either type with no branch, so that several loads can be in flight: an int32 is read twice, and shifted back.
  __device__ i64 given(int segment) const {
    const u32* at = (const u32*)(lengths + segment * stride * itemsize);
    return u64(at[itemsize / 8]) << 32 | at[0];
  }

  __device__ i64 clamped(i64 bits) const { return min(max(bits >> (64 - 8 * itemsize), 0ll), total); }

  __device__ i64 length(int segment) const { return clamped(given(segment)); }
};

struct Sides {
  Side at[2];
};

struct Problem {
  char *merged, *a, *b;  // in a merge, a null b stands for zeros
  i64 a_bytes, b_bytes;
  const i64* edges;
  i64 segments;
#if OWN_SEGMENTS
  Sides sides;
  i64 row_bytes;
#endif
};

#if OWN_SEGMENTS
#include "own_edges.cuh"
#endif

// The block's tile, and the runs of its source: all of them in a split, and those of one side in a merge.
template <bool IS_SPLIT, int BYTES>
struct Tile {
  const Problem& problem;
  const char* source;
  i64 begin, end;
  int side, runs;

  __device__ explicit Tile(const Problem& p) : problem(p) {
    i64 a_tiles = (p.a_bytes + BYTES - 1) / BYTES;
    side = !IS_SPLIT && blockIdx.x >= a_tiles;
    source = IS_SPLIT ? p.merged : side ? p.b : p.a;
    begin = (blockIdx.x - side * a_tiles) * BYTES;
    end = min(begin + BYTES, IS_SPLIT ? p.a_bytes + p.b_bytes : side ? p.b_bytes : p.a_bytes);
    runs = IS_SPLIT ? 2 * p.segments : p.segments;
  }

  __device__ i64 edge(int index) const {
#if OWN_SEGMENTS
    return own_edges[index & 1][index >> 1];
#else
    return problem.edges[index];
#endif
  }

  // In the source. `start(runs)` is its size.
  __device__ i64 start(int run) const {
    return IS_SPLIT ? edge(run) + edge(run + 1) : edge(2 * run + side);
  }

  // Add a byte's position in the source, and this is where it goes.
  __device__ char* target(int run) const {
    if (IS_SPLIT) return (run % 2 ? problem.b : problem.a) - edge(run + 1);
    return problem.merged + edge(2 * run + side + 1);
  }

  // The run that holds a byte. The warp asks together, and each step leaves a 32nd of the runs.
  __device__ int find(i64 at) const {
    int run = 0;
#pragma unroll 1
    for (int shift = (31 - __clz(max(runs - 1, 1))) / 5 * 5; shift >= 0; shift -= 5) {
      int probe = run + (threadIdx.x % 32 << shift);
      run += (__popc(__ballot_sync(~0u, probe < runs && start(probe) <= at)) - 1) << shift;
    }
    return run;
  }

  // The same for one thread, from a run that starts no later. The steps double, so a near run is found soonest.
  __device__ int find_from(int run, i64 at) const {
    int step = 1;
    for (; run + step < runs && start(run + step) <= at; step *= 2) run += step;
    while (step /= 2)
      if (run + step < runs && start(run + step) <= at) run += step;
    return run;
  }
};
