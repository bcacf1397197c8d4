// Sums that need none of CUDA's headers: with blocks, a warp, a quarter of one, or a thread for each row.

#include "../_cuda/asynchronous.cuh"
#include "share.cuh"

__device__ float block_sum(float value) {
  __shared__ float warps[THREADS / 32];
  value = sum_of_lanes<32>(value);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return sum_of_lanes<32>(threadIdx.x < THREADS / 32 ? warps[threadIdx.x] : 0);
}

KERNEL(THREADS) sum_plain(Job job) { store_piece(job, blockIdx.x, block_sum(share_of_piece(job, blockIdx.x))); }
KERNEL(THREADS) finish_plain(Job job) { store_row(job, blockIdx.x, block_sum(share_of_partials(job, blockIdx.x))); }

template <int LANES>
__device__ void sum_side_by_side(const Job& job) {
  const u64 row = u64(blockIdx.x) * (FEW_THREADS / LANES) + threadIdx.x / LANES;
  const float sum = sum_of_lanes<LANES>(row < job.rows ? share<LANES>(job, row, threadIdx.x % LANES, 0, 1) : 0);
  if (row < job.rows && threadIdx.x % LANES == 0) job.out[row] = as_bits(sum);
}

KERNEL(FEW_THREADS) sum_lanes_32(Job job) { sum_side_by_side<32>(job); }
KERNEL(FEW_THREADS) sum_lanes_8(Job job) { sum_side_by_side<8>(job); }

// A Unit is the widest access that divides a row. So rows lie an odd number of units apart, and neighbouring threads
// read different banks. Rows of whole vectors may not, and get a vector of padding after every 128 bytes.
template <typename Unit>
__device__ void sum_by_threads(const Bits* from, Bits* out, u32 rows, u32 cols, uint4* stage) {
  const auto padded = [](u32 at) { return sizeof(Unit) == 16 ? at + at / 8 : at; };
  const u32 count = rows * cols, vectors = count * sizeof(Bits) / 16, units = cols * sizeof(Bits) / sizeof(Unit);
  for (u32 at = threadIdx.x; at < vectors; at += FEW_THREADS) {
    load_async(shared_address(stage + padded(at)), reinterpret_cast<const uint4*>(from) + at);
  }
  commit_loads();
  const u32 rest = vectors * 16 / sizeof(Bits) + threadIdx.x;
  if (rest < count) reinterpret_cast<Bits*>(stage)[rest] = from[rest];
  await_loads<0>();
  __syncthreads();
  for (u32 row = threadIdx.x; row < rows; row += FEW_THREADS) {
    float sum = 0;
#pragma unroll 4
    for (u32 i = 0; i < units; ++i) sum += total(reinterpret_cast<const Unit*>(stage)[padded(row * units + i)]);
    out[row] = as_bits(sum);
  }
}

// For rows too short to be read side by side. `x` is at a multiple of 16 bytes, and so is every eighth row.
KERNEL(FEW_THREADS) sum_staged(Job job) {
  __shared__ uint4 stage[STAGE_BYTES / 16 * 9 / 8];
  const u32 cols = job.cols, bytes = cols * sizeof(Bits), each = STAGE_BYTES / 8 / bytes * 8;
  const u64 first = u64(blockIdx.x) * each;
  const u32 rows = min(u64(each), job.rows - first);
  const Bits* from = job.x + first * cols;
  if (bytes % 16 == 0) sum_by_threads<uint4>(from, job.out + first, rows, cols, stage);
  else if (bytes % 8 == 0) sum_by_threads<uint2>(from, job.out + first, rows, cols, stage);
  else if (bytes % 4 == 0) sum_by_threads<u32>(from, job.out + first, rows, cols, stage);
  else sum_by_threads<Bits>(from, job.out + first, rows, cols, stage);
}
