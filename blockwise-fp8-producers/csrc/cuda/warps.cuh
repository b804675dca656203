// A kernel for plain calls with very few groups, which wait for one thread's chain of instructions and not for memory.
// A warp takes a group, 4 elements to a thread, which makes that chain short.
#pragma once

#include "steps.cuh"

namespace fp8 {

constexpr int kShare = kGroup / kWarp;

struct Share {
  uint32_t pairs[kShare / 2];
};

// Volatile, so that it stays after `wait_for_earlier_kernels`.
__device__ __forceinline__ Share load_share(const char* address) {
  Share share;
  asm volatile("ld.global.v2.u32 {%0, %1}, [%2];"
               : "=r"(share.pairs[0]), "=r"(share.pairs[1])
               : "l"(address)
               : "memory");
  return share;
}

template <Op op, class Half>
__global__ __maxnreg__(registers(op, {Walk::kWarps, Variant::kPlain, 1})) void produce_warps(const Problem problem,
                                                                                             const Plan plan) {
  const Problem p = assuming_plain<op>(problem);
  const uint32_t lane = threadIdx.x % kWarp, warp = blockIdx.x * plan.teams_per_block + threadIdx.x / kWarp;
  const uint32_t row = plan.teams_per_row.into(warp), group = warp - row * p.groups;
  const size_t column = group * kGroup + lane * kShare;
  const bool real = row < p.rows, biased = has_bias(op) && p.bias.data;
  const char* first = p.first.data + row * p.first.stride + 2 * column;
  const char* second = p.second.data + row * p.second.stride + 2 * column;
  const char* bias = p.bias.data + 2 * column;
  char* codes = p.codes.data + row * p.codes.stride + column;
  if (plan.design.prefetch_own && real && lane % kTeam == 0) {
    prefetch(first);
    if (has_second_input(op)) prefetch(second);
    if (biased && row == 0) prefetch(bias);
  }
  wait_for_earlier_kernels();

  uint32_t word = 0;
  float scale = 1.f;
  if (real) {
    const Share share = load_share(first);
    // No op has both a second input and a bias.
    const Share operand = has_second_input(op) ? load_share(second) : biased ? load_share(bias) : Share{};
    const auto read_operand = [&](float (&out)[kShare]) { Half::unpack(operand.pairs, out); };
    float x[kShare];
    Half::unpack(share.pairs, x);
    transform<op, Half>(p, {}, x, read_operand, Absent{}, read_operand);
    // Magnitudes are ordered as their bits are, with NaN above the rest.
    const float group_peak = __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(peak(x))));
    scale = divide_by_scale<op>(p, group_peak, x);
    word = four_codes(x);
  }
  if (row >= p.padded_rows) return;
  *reinterpret_cast<uint32_t*>(codes) = word;
  if (lane == 0) store_scale(p, row, group, scale);
}

}  // namespace fp8
