// Hopper's matrix instructions.

#include "../_cuda/products.cuh"

__device__ inline void store_matrices(u32 to, const u32* four, int when) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0;"
               "@p stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};}"
               ::"r"(to), "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]), "r"(when) : "memory");
}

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
