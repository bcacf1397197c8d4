// The element types, without CUDA's headers: how a 32-bit word turns into floats and back.
// The host defines ELEMENT as one of them.

#include "basics.cuh"

struct Fp32 {
  using Bits = unsigned;
  static constexpr int PER_WORD = 1;
  static constexpr unsigned MINUS_INFINITY = 0xff800000;
  static __device__ void unpack(unsigned word, float* to) { to[0] = __uint_as_float(word); }
  static __device__ unsigned pack(const float* from) { return __float_as_uint(from[0]); }
  static __device__ unsigned larger(unsigned a, unsigned b) {
    return __float_as_uint(fmaxf(__uint_as_float(a), __uint_as_float(b)));
  }
  static __device__ unsigned product(unsigned a, unsigned b) {
    return __float_as_uint(__uint_as_float(a) * __uint_as_float(b));
  }
};

struct Bf16 {
  using Bits = unsigned short;
  static constexpr int PER_WORD = 2;
  static constexpr unsigned MINUS_INFINITY = 0xff80ff80;
  static __device__ void unpack(unsigned word, float* to) {
    to[0] = __uint_as_float(word << 16);
    to[1] = __uint_as_float(word & 0xffff0000);
  }
  static __device__ unsigned pack(const float* from) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(from[1]), "f"(from[0]));
    return word;
  }
  static __device__ unsigned larger(unsigned a, unsigned b) {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static __device__ unsigned product(unsigned a, unsigned b) {
    // It adds -0, since a plain product needs sm_90.
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
    return a;
  }
};

struct Fp16 {
  using Bits = unsigned short;
  static constexpr int PER_WORD = 2;
  static constexpr unsigned MINUS_INFINITY = 0xfc00fc00;
  static __device__ void unpack(unsigned word, float* to) {
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(to[0]), "=f"(to[1])
        : "r"(word));
  }
  static __device__ unsigned pack(const float* from) {
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(from[1]), "f"(from[0]));
    return word;
  }
  static __device__ unsigned larger(unsigned a, unsigned b) {
    asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static __device__ unsigned product(unsigned a, unsigned b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};

using Bits = ELEMENT::Bits;
constexpr int PER_WORD = ELEMENT::PER_WORD, PER_VECTOR = 4 * PER_WORD;

// The first element in a word.
__device__ inline float as_float(u32 word) {
  float values[PER_WORD];
  ELEMENT::unpack(word, values);
  return values[0];
}

__device__ inline Bits as_bits(float value) {
  const float values[2] = {value, 0};
  return ELEMENT::pack(values);
}
