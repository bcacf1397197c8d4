// Hopper's matrix instructions.

#include "../_cuda/asynchronous.cuh"

__device__ inline void store_matrices(u32 to, const u32* four, int when) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0;"
               "@p stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};}"
               ::"r"(to), "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]), "r"(when) : "memory");
}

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
#define TEXT_OF(...) #__VA_ARGS__
#define TEXT(...) TEXT_OF(__VA_ARGS__)

#if EIGHT_BIT
#define DEPTH "k32"
#define LAYOUTS ""
#else
#define DEPTH "k16"
#define LAYOUTS ", " TEXT(A_ACROSS) ", " TEXT(B_ACROSS)
#endif

#define PRODUCT(COLUMNS, SUMS, OPERANDS, ADD, ...)                                                              \
  __device__ inline void product(float (&s)[COLUMNS / 2], u64 a, u64 b, int add) {                              \
    asm volatile("{.reg .pred add; setp.ne.b32 add, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #COLUMNS DEPTH \
                 ".f32." TEXT(A_TYPE) "." TEXT(B_TYPE) " {" SUMS "}, " OPERANDS ", add, 1, 1" LAYOUTS ";}"      \
                 : __VA_ARGS__ : "l"(a), "l"(b), "r"(add));                                                     \
  }

// s = a × b, plus s if `add`, over 32 bytes of K.
PRODUCT(64, SUMS_0, "%32, %33", "%34", BIND_32(s, 0))
PRODUCT(128, SUMS_0 ", " SUMS_1, "%64, %65", "%66", BIND_32(s, 0), BIND_32(s, 32))
PRODUCT(192, SUMS_0 ", " SUMS_1 ", " SUMS_2, "%96, %97", "%98", BIND_32(s, 0), BIND_32(s, 32), BIND_32(s, 64))
PRODUCT(256, SUMS_0 ", " SUMS_1 ", " SUMS_2 ", " SUMS_3, "%128, %129", "%130",
        BIND_32(s, 0), BIND_32(s, 32), BIND_32(s, 64), BIND_32(s, 96))
