// The instructions of sm_90a that the product needs. An address in shared memory is a 32-bit number.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace fp8::hopper {

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

__device__ inline int lane() { return threadIdx.x % 32; }

__device__ inline uint32_t rank_in_cluster() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Returns whether this is the one thread of a converged warp that acts for it.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Under programmatic dependent launch, a kernel may load or store only after this.
__device__ inline void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ inline void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Waits for all threads of the cluster, but not for their stores.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Returns the address of the same place in another block of the cluster.
__device__ inline uint32_t in_block(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void init_barrier(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Shows this thread's new barriers to the cluster and to the copy engine.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// The next two have a predicate in place of a branch, which would hold up the warp's other threads.
__device__ inline void arrive_if(bool wanted, uint32_t barrier) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               :
               : "r"(barrier), "r"(int{wanted})
               : "memory");
}

__device__ inline void arrive_in_block_if(bool wanted, uint32_t barrier, uint32_t rank) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
               :
               : "r"(in_block(barrier, rank)), "r"(int{wanted})
               : "memory");
}

__device__ inline void arrive_and_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's `copy_word`s have landed.
__device__ inline void arrive_after_words(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits until the barrier's phase of this parity has ended.
__device__ inline void wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}

// Waits for the first phase of a barrier on which other blocks count their stores.
__device__ inline void wait_for_cluster(uint32_t barrier) {
  asm volatile(
      "{ .reg .pred ended; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], 0;"
      "@!ended bra again; }"
      :
      : "r"(barrier)
      : "memory");
}

__device__ inline void copy_word(uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

__device__ inline void wait_for_words() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline float load_float(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

__device__ inline void store_float(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

__device__ inline float4 load_four(uint32_t address) {
  float4 four;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "r"(address)
               : "memory");
  return four;
}

// Stores four floats in a block of the cluster, and counts their bytes on that block's barrier.
__device__ inline void send_four(float2 first, float2 second, uint32_t target, uint32_t barrier, uint32_t rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(in_block(target, rank)), "f"(first.x), "f"(first.y), "f"(second.x), "f"(second.y),
                 "r"(in_block(barrier, rank))
               : "memory");
}

// Stores four matrices of 8 rows of 16 bytes. Each thread of the warp gives the address of one row.
__device__ inline void store_matrices(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Where a box of a tensor map starts. The copy engine reads zeros past the map's end, and writes nothing there.
struct Corner {
  int column;
  int row;
  int outer;
};

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The L2 is coherent, so earlier kernels may still be writing what the next two prefetch.
__device__ inline void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

__device__ inline void prefetch_box(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :
               : "l"(&map), "r"(at.column), "r"(at.row), "r"(at.outer)
               : "memory");
}

#define FP8_LOAD_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"

__device__ inline void load_box(uint32_t target, const CUtensorMap& map, Corner at, uint32_t barrier) {
  asm volatile(FP8_LOAD_BOX " [%0], [%1, {%2, %3, %4}], [%5];"
               :
               : "r"(target), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.outer), "r"(barrier)
               : "memory");
}

// The same, for a box that the L2 should drop first. An explicit `evict_normal` is slower than no policy.
__device__ inline void load_box_once(uint32_t target, const CUtensorMap& map, Corner at, uint32_t barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(FP8_LOAD_BOX ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
               :
               : "r"(target), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.outer), "r"(barrier), "l"(policy)
               : "memory");
}

// The same, for the same addresses in both blocks of a cluster of two.
__device__ inline void load_box_for_pair(uint32_t target, const CUtensorMap& map, Corner at, uint32_t barrier) {
  asm volatile(FP8_LOAD_BOX ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
               :
               : "r"(target), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.outer), "r"(barrier), "h"(uint16_t{0b11})
               : "memory");
}

// Shows this thread's stores in shared memory to the copy engine.
__device__ inline void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void store_box(const CUtensorMap& map, Corner at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;"
      :
      : "l"(&map), "r"(at.column), "r"(at.row), "r"(at.outer), "r"(source)
      : "memory");
}

// Waits until all but this thread's last `kPending` stored boxes have been read.
template <int kPending>
__device__ void wait_for_boxes() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace fp8::hopper
