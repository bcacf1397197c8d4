// Packed weights to pairs of 16-bit floats.
//
// The host defines BF16 (or else fp16), the weights' EXPONENT and MANTISSA bits, BLOCK (weights that share a scale:
// 32 for E8M0 scales, 16 for E4M3) and HARDWARE (convert with Blackwell's instructions; fp16 only).

using Pair = unsigned;

constexpr int BITS = 1 + EXPONENT + MANTISSA;
constexpr int WIDE_MANTISSA = BF16 ? 7 : 10, WIDE_BIAS = BF16 ? 127 : 15;
constexpr int BIAS = (1 << (EXPONENT - 1)) - 1;
// A code's bits, set down in a 16-bit float, are its value over 2^SHORTFALL. That holds for subnormals too.
constexpr int SHORTFALL = WIDE_BIAS - BIAS;
// The largest E4M3 scale can't make up all of that without overflowing, so the sums are left short by this much.
constexpr int LEFT_OVER = BLOCK == 32 ? 0 : 7;

#if BF16
#define WIDE "bf16"
#else
#define WIDE "f16"
#endif

constexpr Pair twice(unsigned half) { return half * 0x10001u; }
constexpr Pair power_of_two(int exponent) { return twice((WIDE_BIAS + exponent) << WIDE_MANTISSA); }

// Unlike __byte_perm, this keeps the selector's top bits, which spread a byte's sign.
unsigned permute(unsigned a, unsigned b, unsigned selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}

Pair times(Pair a, Pair b) {
#if __CUDA_ARCH__ >= 900
  asm("mul.rn." WIDE "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  asm("fma.rn." WIDE "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(twice(0x8000)));
#endif
  return a;
}

// Written as a move, which the assembler folds into the operand of a multiplication.
Pair repeat(Pair pair, bool high) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[high]));
  return pair;
}

float widen(unsigned short half) {
  if (BF16) return __uint_as_float(unsigned(half) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

Pair narrow(float low, float high) {
  Pair pair;
  asm("cvt.rn." WIDE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Sets down the code that starts at bit AT of each half of the word.
template <int AT>
Pair place(unsigned word) {
  constexpr int UP = WIDE_MANTISSA - MANTISSA - AT, SIGN_UP = 16 - BITS - AT;
  constexpr Pair MAGNITUDE = twice(((1 << (BITS - 1)) - 1) << (WIDE_MANTISSA - MANTISSA)), SIGN = twice(0x8000);
  if constexpr (UP >= 0 && SIGN_UP - UP >= BITS) {
    // One multiplication makes both shifted copies, where they can't overlap.
    return (word & twice(((1 << BITS) - 1) << AT)) * ((1 << UP) + (1 << SIGN_UP)) & (MAGNITUDE | SIGN);
  } else if constexpr (UP >= 0) {
    return (word << UP & MAGNITUDE) | (word << SIGN_UP & SIGN);
  } else {
    return (word >> -UP & MAGNITUDE) | (word << SIGN_UP & SIGN);
  }
}

// Eight weights in a row become four pairs. The product is the same in any order that the inputs share, so pair j
// is weights j and j + 4, which one shift moves together. Only the FP4 instruction takes neighbours.
constexpr bool PAIRS_ARE_NEIGHBOURS = HARDWARE && BITS == 4;

#if HARDWARE
Pair convert(unsigned short codes) {
  Pair pair;
#if MANTISSA == 1
  asm("{.reg .b8 low, high; mov.b16 {low, high}, %1; cvt.rn.f16x2.e2m1x2 %0, low;}" : "=r"(pair) : "h"(codes));
#elif MANTISSA == 2
  asm("cvt.rn.f16x2.e3m2x2 %0, %1;" : "=r"(pair) : "h"(codes));
#else
  asm("cvt.rn.f16x2.e2m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#endif
  return times(pair, power_of_two(-SHORTFALL));
}

void decode(unsigned word, Pair (&pairs)[4]) {
  for (int j = 0; j < 4; ++j) pairs[j] = convert(word >> 8 * j);
}

template <int AT>
Pair decode_pair(unsigned word) { return convert(permute(word >> AT, 0, 0x20) & 0x3f3f); }
#else
void decode(unsigned word, Pair (&pairs)[4]) {
  pairs[0] = place<0>(word), pairs[1] = place<4>(word);
  pairs[2] = BF16 ? place<0>(word >> 8) : place<8>(word), pairs[3] = BF16 ? place<4>(word >> 8) : place<12>(word);
}

template <int AT>
Pair decode_pair(unsigned word) { return place<AT>(word); }
#endif

// FP6: two lanes share three words. Each has the middle one, and the outer one on its own side.
void decode(unsigned outer, unsigned middle, bool is_second, Pair (&pairs)[4]) {
  const unsigned early = permute(outer, middle, is_second ? 0x2176 : 0x4310);
  const unsigned late = permute(outer, middle, is_second ? 0x3207 : 0x5421);
  pairs[0] = decode_pair<0>(early), pairs[1] = decode_pair<6>(early);
  pairs[2] = decode_pair<4>(late), pairs[3] = decode_pair<10>(late);
}

// Sets the top bit of each of four scales that `factors` can't take, and perhaps of its neighbour: E8M0 from 2 up,
// and E4M3 that is negative or NaN.
unsigned mark_unusual(unsigned scales) { return BLOCK == 32 ? scales : scales | scales + 0x01010101; }

// Two ordinary scales, one in each half, as the factors that finish a decoded pair.
Pair factors(Pair scales) {
  if (BLOCK == 16) {
    constexpr int OWN_SHORTFALL = WIDE_BIAS - 7, REST = SHORTFALL - LEFT_OVER;
    scales <<= WIDE_MANTISSA - 3;
    if (BF16) return times(times(scales, power_of_two(OWN_SHORTFALL)), power_of_two(REST));
    return times(scales, power_of_two(OWN_SHORTFALL + REST));
  }
  if (BF16) return (scales << 7) + twice(SHORTFALL << 7);
  constexpr unsigned VANISHING = 97;  // from here down, every weight rounds to zero in fp16
  asm("max.f16x2 %0, %0, %1;" : "+r"(scales) : "r"(twice(VANISHING)));
  return times((scales - twice(VANISHING)) << 10, power_of_two(-BIAS));
}

// Finishes a decoded pair for any scale.
Pair scale_slowly(Pair pair, unsigned scale) {
  if (BLOCK == 16) {
    const Pair factor = (scale & 127) == 127 ? twice(0x7fff) : factors(twice(scale & 127));
    return times(pair, factor | twice((scale & 128) << 8));
  }
  const float factor = __uint_as_float(scale == 255 ? 0x7fffffff : max(scale << 23, 1u << 22));
  pair = times(pair, power_of_two(SHORTFALL));
  return narrow(widen(pair) * factor, widen(pair >> 16) * factor);
}
