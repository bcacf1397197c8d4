constexpr int THREADS = 64;

#if CP_ASYNC
// Each thread copies 16 bytes into shared memory, and reads another's.
extern "C" __global__ void cp_async(const int4* given, int4* reversed) {
  __shared__ int4 staged[THREADS];
  const unsigned mine = __cvta_generic_to_shared(staged + threadIdx.x);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               ::"r"(mine), "l"(__cvta_generic_to_global(given + threadIdx.x)) : "memory");
  asm volatile("cp.async.commit_group; cp.async.wait_group 0;" ::: "memory");
  __syncthreads();
  reversed[threadIdx.x] = staged[THREADS - 1 - threadIdx.x];
}

#elif MBARRIER
// Two warps swap values. The second writes late, so a barrier that didn't hold would show.
extern "C" __global__ void mbarrier(const int4* given, int4* reversed) {
  __shared__ int4 staged[THREADS];
  __shared__ alignas(8) unsigned long long barrier;
  const unsigned barrier_at = __cvta_generic_to_shared(&barrier);
  staged[threadIdx.x] = {-1, -1, -1, -1};
  if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier_at), "n"(THREADS) : "memory");
  __syncthreads();

  if (threadIdx.x >= THREADS / 2) {
    for (const long long start = clock64(); clock64() - start < 200000;) {}
  }
  staged[threadIdx.x] = given[threadIdx.x];
  unsigned long long phase;
  asm volatile("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(phase) : "r"(barrier_at) : "memory");
  for (unsigned done = 0; !done;) {
    asm volatile("{.reg .pred p; mbarrier.test_wait.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(barrier_at), "l"(phase) : "memory");
  }
  reversed[threadIdx.x] = staged[THREADS - 1 - threadIdx.x];
}

#elif COPY
extern "C" __global__ void copy(const int* given, int* copied) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  copied[at] = given[at];
}

#elif CHASE
constexpr int LAPS = 32, STEPS = 256;

// One thread follows two chains of indices by turns, past L1. Each load waits for the last, so a lap's cycles are latency.
extern "C" __global__ void chase(const int* first, const int* second, int* ends, long long* cycles) {
  int at[2] = {0, 0};
  for (int lap = 0; lap < LAPS; ++lap) {
    for (int side = 0; side < 2; ++side) {
      const int* chain = side ? second : first;
      const long long start = clock64();
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step) {
        asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(at[side]) : "l"(__cvta_generic_to_global(chain + at[side])));
      }
      ends[side * LAPS + lap] = at[side];
      cycles[side * LAPS + lap] = clock64() - start;
    }
  }
}
#endif
