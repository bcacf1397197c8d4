// The asynchronous instructions of sm_90 and later. An address in shared memory is a 32-bit offset.

#include "basics.cuh"

struct alignas(64) TensorMap {
  char opaque[128];
};

__device__ inline void barrier_init(u32 barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

__device__ inline void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ inline void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// At the same offset in another block of the cluster.
__device__ inline void barrier_arrive(u32 barrier, u32 block) {
  asm volatile("{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at];}"
               ::"r"(barrier), "r"(block) : "memory");
}

__device__ inline void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(barrier), "r"(parity) : "memory");
}

__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// One lane of the warp, always the same. Unlike a test of its number, this lets the compiler use uniform registers.
__device__ inline bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

__device__ inline void await_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void admit_later_kernels() { asm volatile("griddepcontrol.launch_dependents;"); }

__device__ inline void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// What won't be read again is the first to leave L2.
__device__ inline u64 cache_policy(bool once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return once ? first : normal;
}

#define LOAD_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

// A box that isn't read just `once` gets no hint at all: even evict_normal slows the SMs that read the same lines.
__device__ inline void load_box(u32 to, const TensorMap& map, int inner, int outer, u32 barrier, bool once = false) {
  if (once) {
    asm volatile(LOAD_BOX ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(barrier), "l"(cache_policy(true)) : "memory");
  } else {
    asm volatile(LOAD_BOX " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(barrier) : "memory");
  }
}

// To each block of the cluster whose bit is set.
__device__ inline void share_box(u32 to, const TensorMap& map, int inner, int outer, u32 barrier, bool once,
                                 unsigned short blocks) {
  if (once) {
    asm volatile(LOAD_BOX ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;"
                 ::"r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(barrier), "h"(blocks), "l"(cache_policy(true))
                 : "memory");
  } else {
    asm volatile(LOAD_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(barrier), "h"(blocks) : "memory");
  }
}

__device__ inline void store_box(const TensorMap& map, int inner, int outer, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(inner), "r"(outer), "r"(from) : "memory");
}

// Until at most PENDING of this thread's stores still read shared memory.
template <int PENDING>
__device__ inline void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

__device__ inline void show_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A run of bytes, with no tensor map. Both addresses and the length are multiples of 16.
__device__ inline void load_bulk(u32 to, const void* from, int bytes, u32 barrier, u64 policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

// Like store_box, it is a group of its own for await_stores.
__device__ inline void store_bulk(void* to, u32 from, int bytes, u64 policy) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
               " cp.async.bulk.commit_group;"
               ::"l"(to), "r"(from), "r"(bytes), "l"(policy) : "memory");
}

// 16 bytes, past the registers and L1. These three need only sm_80.
__device__ inline void load_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

__device__ inline void commit_loads() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most PENDING of this thread's committed groups are still on their way.
template <int PENDING>
__device__ inline void await_loads() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
