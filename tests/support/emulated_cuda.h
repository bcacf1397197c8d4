// Just enough of CUDA to run the layers' kernels on a CPU: one block at a time, each thread a fiber that runs until
// it must wait for others. See emulated.py.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __maxnreg__(...)

using std::min;

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

static float __uint_as_float(unsigned word) { return __builtin_bit_cast(float, word); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static float __fmul_rn(float a, float b) { return a * b; }
static float __fdividef(float a, float b) { return a / b; }
static float rsqrtf(float value) { return 1 / sqrt((double)value); }
unsigned __cvta_generic_to_shared(const void*);

// Each inline PTX statement becomes a call of the function that is named after its instruction.
static unsigned bfloat16_bits(float value) {
  const unsigned word = __float_as_uint(value);
  return value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}
static unsigned float16_bits(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }
static void cvt_rn_bf16x2_f32(unsigned& to, float high, float low) {
  to = bfloat16_bits(high) << 16 | bfloat16_bits(low);
}
static void cvt_rn_f16x2_f32(unsigned& to, float high, float low) { to = float16_bits(high) << 16 | float16_bits(low); }
static void cvt_f32_f16(float& low, float& high, unsigned word) {
  low = __builtin_bit_cast(_Float16, (unsigned short)word);
  high = __builtin_bit_cast(_Float16, (unsigned short)(word >> 16));
}
static void fma_rn_bf16x2(unsigned& to, unsigned factor, unsigned added) {
  const auto half = [&](int shift) {
    const auto value = [&](unsigned word) { return __uint_as_float(word >> shift << 16); };
    return fmaf(value(to), value(factor), value(added));
  };
  cvt_rn_bf16x2_f32(to, half(16), half(0));
}
static void mul_rn_f16x2(unsigned& to, unsigned factor) {
  float a[2], b[2];
  cvt_f32_f16(a[0], a[1], to), cvt_f32_f16(b[0], b[1], factor);
  cvt_rn_f16x2_f32(to, a[1] * b[1], a[0] * b[0]);
}
static void ex2_approx_ftz_f32(float& to, float exponent) { to = exponent < -126 ? 0 : exp2f(exponent); }
static void rcp_approx_f32(float& to, float value) { to = 1 / value; }
static void rcp_approx_ftz_f32(float& to, float value) { to = fabsf(value) > 0x1p126f ? 0 : 1 / value; }
static void xor_b32(unsigned& to, unsigned other) { to ^= other; }
static void prefetch_global_L2(const void* address) { *(volatile char*)address; }
void max_bf16x2(unsigned&, unsigned);
void max_f16x2(unsigned&, unsigned);

namespace emulator {

constexpr int STACK = 1 << 15;

struct Fiber {
  jmp_buf place;
  ucontext_t context;
  bool started;
  enum { READY, IN_SHUFFLE, AT_BARRIER, DONE } state;
  float offered, received;
  int partner;
};

static Fiber fibers[1024];
static jmp_buf scheduler;
static std::function<void()> body;

static void wait(decltype(Fiber::state) state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  if (!_setjmp(self.place)) _longjmp(scheduler, 1);
}

static void fiber_main() {
  for (;;) body(), wait(Fiber::DONE);
}

__attribute__((noinline)) static void resume(unsigned thread) {
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.place, 1);
  fiber.started = true;
  getcontext(&fiber.context);
  fiber.context.uc_stack = {malloc(STACK), 0, STACK};
  makecontext(&fiber.context, fiber_main, 0);
  setcontext(&fiber.context);
}

// A warp runs alone up to its next barrier, so one that is missing shows. False if threads part ways at a shuffle or
// at a barrier.
static bool run_block() {
  for (;;) {
    for (unsigned first = 0; first < blockDim.x; first += 32) {
      Fiber* warp = fibers + first;
      for (;;) {
        for (int lane = 0; lane < 32; ++lane) resume(first + lane);
        for (int lane = 0; lane < 32; ++lane) {
          if (warp[lane].state != warp->state) return false;
        }
        if (warp->state != Fiber::IN_SHUFFLE) break;
        for (int lane = 0; lane < 32; ++lane) warp[lane].received = warp[lane ^ warp[lane].partner].offered;
      }
      if (warp->state != fibers->state) return false;
    }
    if (fibers->state == Fiber::DONE) return true;
  }
}

// 0 if all went well.
template <class Call, class Shape>
int launch(void (*kernel)(Call, Shape), unsigned blocks, unsigned threads, void** arguments, size_t* sizes) {
  if (sizes[0] != sizeof(Call) || sizes[1] != sizeof(Shape)) return 1;
  if (blocks == 0 || threads == 0 || threads > 1024 || threads % 32) return 2;
  body = [=] { kernel(*(Call*)arguments[0], *(Shape*)arguments[1]); };
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!run_block()) return 3;
  }
  return 0;
}

}  // namespace emulator

static void __syncthreads() { emulator::wait(emulator::Fiber::AT_BARRIER); }

static float __shfl_xor_sync(unsigned, float value, int partner) {
  emulator::Fiber& self = emulator::fibers[threadIdx.x];
  self.offered = value, self.partner = partner;
  emulator::wait(emulator::Fiber::IN_SHUFFLE);
  return self.received;
}
