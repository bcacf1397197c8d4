// c = a × bᵀ in one block, for row-major fp16 a (M × K) and b (N × K) and fp32 c. Each instruction covers 16 of K.

constexpr int N = 16, K = 64;

#if WMMA_PRODUCT
#include <mma.h>

namespace wmma = nvcuda::wmma;

// Each warp has 16 rows.
extern "C" __global__ void wmma_product(const __half* a, const __half* b, float* c) {
  const int row = threadIdx.x / 32 * 16;
  wmma::fragment<wmma::matrix_a, 16, N, 16, __half, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, 16, N, 16, __half, wmma::col_major> right;
  wmma::fragment<wmma::accumulator, 16, N, 16, float> sum;
  wmma::fill_fragment(sum, 0.0f);
  for (int k = 0; k < K; k += 16) {
    wmma::load_matrix_sync(left, a + row * K + k, K);
    wmma::load_matrix_sync(right, b + k, K);
    wmma::mma_sync(sum, left, right, sum);
  }
  wmma::store_matrix_sync(c + row * N, sum, N, wmma::mem_row_major);
}

#elif SYNC_PRODUCT
// Each warp has 16 rows, and makes 8 columns at a time. A word holds two elements.
extern "C" __global__ void sync_product(const unsigned* a, const unsigned* b, float2* c) {
  constexpr int WORDS = K / 2;
  const int group = threadIdx.x % 32 / 4, place = threadIdx.x % 4, row = threadIdx.x / 32 * 16 + group;
  for (int column = 0; column < N; column += 8) {
    float2 upper = {}, lower = {};
    for (int k = 0; k < WORDS; k += 8) {
      const unsigned *left = a + row * WORDS + k + place, *right = b + (column + group) * WORDS + k + place;
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
          " {%0, %1, %2, %3};"
          : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y)
          : "r"(left[0]), "r"(left[8 * WORDS]), "r"(left[4]), "r"(left[8 * WORDS + 4]), "r"(right[0]), "r"(right[4]));
    }
    c[(row * N + column) / 2 + place] = upper;
    c[((row + 8) * N + column) / 2 + place] = lower;
  }
}

#else
constexpr int PIECES = K / 8;  // of 16 bytes, in a row

// An operand in shared memory, unswizzled. Tensor cores read blocks of 8 rows × 16 bytes, each of them contiguous.
template <int ROWS>
struct alignas(128) Operand {
  int4 pieces[PIECES][ROWS];

  __device__ void fill(const int4* matrix) {
    for (int i = threadIdx.x; i < ROWS * PIECES; i += blockDim.x) pieces[i % PIECES][i / PIECES] = matrix[i];
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // In units of 16 bytes: the start, the distance to the next block along K, and to the next 8 rows.
  __device__ unsigned long long descriptor(int step) const {
    const unsigned long long start = (__cvta_generic_to_shared(pieces[2 * step]) & 0x3ffff) >> 4;
    return start | (unsigned long long)ROWS << 16 | 8ull << 32;
  }
};
#endif

#if WGMMA_PRODUCT
constexpr int M = 64;

extern "C" __global__ void wgmma_product(const int4* a, const int4* b, float* c) {
  __shared__ Operand<M> left;
  __shared__ Operand<N> right;
  float sum[8] = {};
  // The first wgmma comes before the fences in fill, so that a GPU with neither is refused for want of wgmma.
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  left.fill(a);
  right.fill(b);
  __syncthreads();

  for (int step = 0; step < K / 16; ++step) {
    // One statement, so that the compiler can't touch the sums while the product is in flight.
    asm volatile("wgmma.fence.sync.aligned;"
                 "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16"
                 " {%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, 1, 1, 1, 0, 0;"
                 "wgmma.commit_group.sync.aligned;"
                 "wgmma.wait_group.sync.aligned 0;"
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]), "+f"(sum[4]), "+f"(sum[5]), "+f"(sum[6]),
                   "+f"(sum[7])
                 : "l"(left.descriptor(step)), "l"(right.descriptor(step)) : "memory");
  }

  // A warp has 16 rows, and a lane has two neighbouring columns in each 8 × 8 block of them.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  for (int i = 0; i < 8; ++i) {
    const int row = 16 * warp + lane / 4 + 8 * (i / 2 % 2), column = 8 * (i / 4) + 2 * (lane % 4) + i % 2;
    c[row * N + column] = sum[i];
  }
}

#elif TCGEN05_PRODUCT
constexpr int M = 128;
constexpr int COLUMNS = 32;  // of tensor memory: the least that can be allocated
constexpr unsigned long long DESCRIPTOR_VERSION = 1ull << 46;
// fp32 sums and the shape. Its zeros mean dense fp16 operands, both contiguous along K.
constexpr unsigned INSTRUCTION = 1 << 4 | (N >> 3) << 17 | (M >> 4) << 24;

__device__ void meet() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
  __syncthreads();
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

extern "C" __global__ void tcgen05_product(const int4* a, const int4* b, float* c) {
  __shared__ Operand<M> left;
  __shared__ Operand<N> right;
  __shared__ alignas(8) unsigned long long finished;
  __shared__ alignas(16) unsigned allocated;
  const unsigned finished_at = __cvta_generic_to_shared(&finished), allocated_at = __cvta_generic_to_shared(&allocated);
  const unsigned warp = threadIdx.x / 32;

  if (warp == 0) {
    asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
                 ::"r"(allocated_at), "n"(COLUMNS) : "memory");
    asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
  }
  if (threadIdx.x == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(finished_at) : "memory");
  left.fill(a);
  right.fill(b);
  meet();
  const unsigned sums = allocated;

  if (threadIdx.x == 0) {
    for (int step = 0; step < K / 16; ++step) {
      asm volatile("{.reg .pred add; setp.ne.u32 add, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, add;}"
                   ::"r"(sums), "l"(left.descriptor(step) | DESCRIPTOR_VERSION),
                   "l"(right.descriptor(step) | DESCRIPTOR_VERSION), "r"(INSTRUCTION), "r"(step) : "memory");
    }
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                 ::"r"(finished_at) : "memory");
  }
  for (unsigned done = 0; !done;) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(finished_at) : "memory");
  }
  meet();

  // An address is a lane in its upper half and a column in its lower. Row i is lane i, and a warp can read only its 32.
  for (int column = 0; column < N; ++column) {
    unsigned bits;
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1]; tcgen05.wait::ld.sync.aligned;"
                 : "=r"(bits) : "r"(sums + (32 * warp << 16) + column) : "memory");
    c[threadIdx.x * N + column] = __uint_as_float(bits);
  }
  meet();
  if (warp == 0) {
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(sums), "n"(COLUMNS) : "memory");
  }
}
#endif
