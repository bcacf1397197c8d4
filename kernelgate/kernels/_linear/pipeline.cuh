// Copies from global to shared memory that run by themselves, and the barrier that says when they are done.

#include "../_cuda/basics.cuh"

using Byte = unsigned char;

// Weights that are read once then replace each other in L2, and not lines that would have to be written back.
unsigned long long read_once() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

struct Barrier {
  unsigned long long state;

  void open(unsigned arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  }

  void arrive() {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(this)) : "memory");
  }

  void arrive_when_copied() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  void wait(unsigned parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
#else
    asm volatile("{.reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1;"
                 "@!p nanosleep.u32 40; @!p bra again;}"
#endif
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// A warp queues BYTES in pieces of PIECE, with zeros past the `left` that there are.
template <int BYTES, int PIECE>
void copy_in_pieces(Byte* destination, const Byte* from, int left, unsigned lane) {
  const unsigned own = lane * PIECE;
  from += own, left -= own;
  // The minimum changes nothing, but keeps the address in one register. If part of it is in a uniform one, ptxas 13.0
  // encodes a copy with a cache hint with registers that it never set.
  unsigned to = shared_address(destination) + own;
  asm("min.u32 %0, %0, 0x7fffffff;" : "+r"(to));
#pragma unroll
  for (int at = 0; at < BYTES; at += 32 * PIECE) {
    if (at + 32 * PIECE > BYTES && at + own >= BYTES) break;
    const int size = RAGGED && PIECE == 4 ? min(max(left - at, 0), PIECE) : at < left ? PIECE : 0;
    if constexpr (PIECE == 16) {
      asm volatile("{.reg .pred p; setp.eq.s32 p, %2, 0;"
                   "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3;}"
                   ::"r"(to + at), "l"(from + at), "r"(size), "l"(read_once()) : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global.L2::cache_hint [%0], [%1], %2, %3, %4;"
                   ::"r"(to + at), "l"(from + at), "n"(PIECE), "r"(size), "l"(read_once()) : "memory");
    }
  }
}

// The same, but what lies past `left` may be anything. Copies in pieces hold up the loads from shared memory that
// queue behind them, so the copy engine does it where there is one.
template <int BYTES, int PIECE>
void copy_run(Byte* destination, const Byte* from, int left, unsigned lane, Barrier& barrier) {
#if __CUDA_ARCH__ >= 900
  if (PIECE == 16) {
    if (lane != 0) return;
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%2], [%3], %1, [%0], %4;"
                 ::"r"(shared_address(&barrier)), "r"(min(left, BYTES)), "r"(shared_address(destination)), "l"(from),
                   "l"(read_once()) : "memory");
    return;
  }
#endif
  copy_in_pieces<BYTES, PIECE>(destination, from, left, lane);
}
