// The steps that all kernels share. With one copy of the arithmetic, every kernel gives the same bytes.
#pragma once

#include "pieces.cuh"
#include "place.cuh"

namespace fp8 {

// From sm_90 on, a launch may start while the kernel before it in the stream still runs. Until this returns it must not
// read or write global memory. The next launch is let in only then, or a queue of them would crowd onto a few SMs.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Safe before that wait: all writes go through the L2, so it never holds a stale copy.
__device__ __forceinline__ void prefetch(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <int kSlots>
__device__ __forceinline__ void prefetch_groups(const Place& at, const char* row, uint32_t element_size) {
  if (at.lane < 4)
    FP8_EACH(slot, kSlots) {
      const uint32_t column = at.group_to_read(slot) * kGroup + at.lane * (kGroup / 4);
      prefetch(row + size_t{column} * element_size);
    }
}

// Asks for the inputs that a later turn will load, which then need no registers while they are in flight.
template <Op op, int kSlots>
__device__ __forceinline__ void prefetch_ahead(const Problem& p, const Plan& plan, const Place& at, uint32_t row,
                                               const char* first, const char* second) {
  if (row >= plan.leading_rows) return;
  prefetch_groups<kSlots>(at, first + plan.rows_ahead * p.first.stride, 2);
  if constexpr (has_second_input(op)) prefetch_groups<kSlots>(at, second + plan.rows_ahead * p.second.stride, 2);
}

// The same problem, with what `is_plain` found spelled out for the compiler.
template <Op op>
__device__ __forceinline__ Problem assuming_plain(Problem p) {
  p.round_intermediate = p.weight.fp32 = p.bias.fp32 = false;
  p.weight_offset = 0.f;
  p.limit = INFINITY;
  if constexpr (is_norm(op)) __builtin_assume(p.weight.data != nullptr);
  if constexpr (is_layer_norm(op)) __builtin_assume(p.bias.data != nullptr);
  return p;
}

// For `transform`, in place of an operand that the op does not have.
struct Absent {
  template <int N>
  __device__ __forceinline__ void operator()(float (&)[N]) const {}
};

__device__ __forceinline__ void store_zero_codes(char* row, uint32_t group, uint32_t lane) {
  *reinterpret_cast<uint4*>(row + group * kGroup + lane * kPiece) = {};
}

__device__ __forceinline__ void fill_padding(const Problem& p, const Place& at, uint32_t row, char* codes) {
#pragma unroll 1
  for (uint32_t group = at.first_group; group < p.groups; group += at.step) {
    store_zero_codes(codes, group, at.lane);
    if (at.lane == 0) store_scale(p, row, group, 1.f);
  }
}

__device__ __forceinline__ float team_peak(const Values& x) {
  return across_team(peak(x), [](float a, float b) { return larger(a, b); });
}

// Divides a thread's values by their group's scale, and returns the scale.
template <Op op, int N>
__device__ __forceinline__ float divide_by_scale(const Problem& p, float group_peak, float (&x)[N]) {
  const float scale = scale_for(group_peak, p.power_of_two);
  const Divisor divisor(scale);
  // Values of 16 bits often land on a tie, which only a true division gets right. A norm's are inexact anyway.
  if (!is_norm(op) || p.round_intermediate) {
    FP8_EACH(i, N) x[i] = divisor.into(x[i]);
  } else {
    FP8_EACH(i, N) x[i] = divisor.roughly_into(x[i]);
  }
  return scale;
}

}  // namespace fp8
