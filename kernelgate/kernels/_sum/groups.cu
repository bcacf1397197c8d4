// Sums with cooperative groups. They share a file because each compile of these headers takes seconds.

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include "share.cuh"

namespace cg = cooperative_groups;

// These two leave the block's sum in its first thread.
__device__ float by_tree(float value) {
  __shared__ float nodes[THREADS];
  const cg::thread_block block = cg::this_thread_block();
  const u32 rank = block.thread_rank();
  nodes[rank] = value;
  for (u32 half = THREADS / 2; half; half /= 2) {
    block.sync();
    if (rank < half) nodes[rank] = value += nodes[rank + half];
  }
  return value;
}

__device__ float by_shuffles(float value) {
  __shared__ float warps[THREADS / 32];
  const cg::thread_block block = cg::this_thread_block();
  const auto warp = cg::tiled_partition<32>(block);
  value = cg::reduce(warp, value, cg::plus<float>());
  if (warp.thread_rank() == 0) warps[warp.meta_group_rank()] = value;
  block.sync();
  return cg::reduce(warp, block.thread_rank() < THREADS / 32 ? warps[block.thread_rank()] : 0, cg::plus<float>());
}

KERNEL(THREADS) sum_tree(Job job) { store_piece(job, blockIdx.x, by_tree(share_of_piece(job, blockIdx.x))); }
KERNEL(THREADS) finish_tree(Job job) { store_row(job, blockIdx.x, by_tree(share_of_partials(job, blockIdx.x))); }

KERNEL(THREADS) sum_shuffle(Job job) { store_piece(job, blockIdx.x, by_shuffles(share_of_piece(job, blockIdx.x))); }
KERNEL(THREADS) finish_shuffle(Job job) { store_row(job, blockIdx.x, by_shuffles(share_of_partials(job, blockIdx.x))); }

// All the blocks of a cooperative launch run at once, so there may be fewer of them than rows.
KERNEL(THREADS) sum_grid(Job job) {
  for (u32 piece = blockIdx.x; piece < job.rows * job.pieces; piece += gridDim.x) {
    store_piece(job, piece, by_shuffles(share_of_piece(job, piece)));
    cg::this_thread_block().sync();
  }
  if (job.pieces == 1) return;
  cg::this_grid().sync();
  if (blockIdx.x < job.rows) store_row(job, blockIdx.x, by_shuffles(share_of_partials(job, blockIdx.x)));
}

#if __CUDA_ARCH__ >= 900
// A cluster for each row.
KERNEL(THREADS) sum_cluster(Job job) {
  __shared__ float partials[MOST_CLUSTER];
  const cg::cluster_group cluster = cg::this_cluster();
  cluster.barrier_arrive();
  const float sum = by_shuffles(share_of_piece(job, blockIdx.x));
  cluster.barrier_wait();  // a block's shared memory may be written only once the block has started
  if (threadIdx.x == 0) cluster.map_shared_rank(partials, 0)[cluster.block_rank()] = sum;
  cluster.sync();
  if (cluster.thread_rank() == 0) {
    float whole = 0;
    for (u32 piece = 0; piece < job.pieces; ++piece) whole += partials[piece];
    job.out[blockIdx.x / job.pieces] = as_bits(whole);
  }
}
#endif
