// What every use of wgmma needs around the instruction itself.

#include "asynchronous.cuh"

__device__ inline void products_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void products_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler doesn't know that wgmma writes its sums late. This keeps their readers behind the wait.
template <int COUNT>
__device__ inline void settle(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// An operand with the 128-byte swizzle: groups of 8 rows lie 1,024 bytes apart, and panels of 64 rows 8,192.
__device__ inline u64 descriptor(u32 address) {
  return (address & 0x3ffff) >> 4 | u64(8192 >> 4) << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}

// wgmma names each of its sums, 32 for every 64 columns.
#define SUMS_0 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_1 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_2 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_3 \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define BIND_4(s, i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define BIND_16(s, i) BIND_4(s, i), BIND_4(s, i + 4), BIND_4(s, i + 8), BIND_4(s, i + 12)
#define BIND_32(s, i) BIND_16(s, i), BIND_16(s, i + 16)
