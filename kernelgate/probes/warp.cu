// Each block is one warp, and each lane gives four answers about the warp's values.
// match and redux are in PTX because their intrinsics are merely undefined on a GPU that lacks them, which gives no reason.

constexpr unsigned ALL = 0xffffffff;

__device__ int at() { return blockIdx.x * blockDim.x + threadIdx.x; }

#if SHUFFLE
extern "C" __global__ void shuffle(const int* given, int4* answers) {
  const int mine = given[at()];
  answers[at()] = {__shfl_sync(ALL, mine, mine % 32), __shfl_xor_sync(ALL, mine, 5), __shfl_up_sync(ALL, mine, 3),
                   __shfl_down_sync(ALL, mine, 3)};
}
#elif VOTE
extern "C" __global__ void vote(const int* given, int4* answers) {
  const int odd = given[at()] % 2;
  answers[at()] = {int(__ballot_sync(ALL, odd)), __any_sync(ALL, odd) != 0, __all_sync(ALL, odd) != 0,
                   __uni_sync(ALL, odd) != 0};
}
#elif MATCH
extern "C" __global__ void match(const int* given, int4* answers) {
  const int key = given[at()] % 4;
  const long long wide = (long long)key << 32;
  int4 found;
  asm volatile("match.any.sync.b32 %0, %1, %2;" : "=r"(found.x) : "r"(key), "r"(ALL));
  asm volatile("match.any.sync.b64 %0, %1, %2;" : "=r"(found.y) : "l"(wide), "r"(ALL));
  asm volatile("match.all.sync.b32 %0, %1, %2;" : "=r"(found.z) : "r"(key), "r"(ALL));
  asm volatile("match.all.sync.b64 %0, %1, %2;" : "=r"(found.w) : "l"(wide), "r"(ALL));
  answers[at()] = found;
}
#elif REDUX
extern "C" __global__ void redux(const int* given, int4* answers) {
  const int mine = given[at()];
  int4 found;
  asm volatile("redux.sync.add.s32 %0, %1, %2;" : "=r"(found.x) : "r"(mine), "r"(ALL));
  asm volatile("redux.sync.min.s32 %0, %1, %2;" : "=r"(found.y) : "r"(mine), "r"(ALL));
  asm volatile("redux.sync.max.s32 %0, %1, %2;" : "=r"(found.z) : "r"(mine), "r"(ALL));
  asm volatile("redux.sync.xor.b32 %0, %1, %2;" : "=r"(found.w) : "r"(mine), "r"(ALL));
  answers[at()] = found;
}
#endif
