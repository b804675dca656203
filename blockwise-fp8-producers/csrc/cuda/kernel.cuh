// The one kernel behind all producers. A row is read once, and stays in registers until it is written as codes.
#pragma once

#include "kernels.h"
#include "pieces.cuh"
#include "statistics.cuh"

namespace fp8 {

// From sm_90 on, a launch may start while the kernel before it in the stream still runs. Until this returns it must not
// read or write global memory. The next launch is let in only then, or a queue of them would crowd onto a few SMs.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Safe before that wait: all writes go through the L2, so it never holds a stale copy.
template <int kSlots>
__device__ __forceinline__ void prefetch_groups(const Place& at, const char* row, uint32_t element_size) {
  if (at.lane < 4)
    FP8_EACH(slot, kSlots) {
      const uint32_t column = at.group_to_read(slot) * kGroup + at.lane * (kGroup / 4);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row + size_t{column} * element_size));
    }
}

// The same problem, with what `is_plain` found spelled out for the compiler.
template <Op op>
__device__ __forceinline__ Problem assuming_plain(Problem p) {
  p.round_intermediate = p.weight.fp32 = p.bias.fp32 = false;
  p.weight_offset = 0.f;
  p.limit = INFINITY;
  if constexpr (is_norm(op)) __builtin_assume(p.weight.data != nullptr);
  if constexpr (op == Op::kLayerNorm) __builtin_assume(p.bias.data != nullptr);
  return p;
}

__device__ __forceinline__ void fill_padding(const Problem& p, const Place& at, char* codes) {
#pragma unroll 1
  for (uint32_t group = at.first_group; group < p.groups; group += at.step) {
    *reinterpret_cast<uint4*>(codes + group * kGroup + at.lane * kPiece) = {};
    if (at.lane == 0) store_scale(p, at.row, group, 1.f);
  }
}

template <Op op, class Half, int kSlots, Variant kVariant>
__global__ __maxnreg__(registers(kVariant)) void produce(const Problem problem, const Plan plan) {
  constexpr bool kPlain = kVariant != Variant::kGeneral;
  const Problem p = kPlain ? assuming_plain<op>(problem) : problem;
  const Place at(p, plan);
  const bool weighted = is_norm(op) && p.weight.data, biased = has_bias(op) && p.bias.data;
  const char* first = p.first.at(at.row_to_read);
  const char* second = has_second_input(op) ? p.second.at(at.row_to_read) : nullptr;
  char* codes = p.codes.at(at.row);
  if (plan.prefetch_rows) {
    prefetch_groups<kSlots>(at, first, 2);
    if constexpr (has_second_input(op)) prefetch_groups<kSlots>(at, second, 2);
  }
  if (at.row == 0) {
    if (weighted) prefetch_groups<kSlots>(at, p.weight.data, p.weight.fp32 ? 4 : 2);
    if (biased) prefetch_groups<kSlots>(at, p.bias.data, p.bias.fp32 ? 4 : 2);
  }
  wait_for_earlier_kernels();
  if (at.pads) fill_padding(p, at, codes);

  // Where registers allow, the vectors are loaded a step before their use.
  constexpr bool kEarly = kSlots == 1 || (kPlain && kSlots == 2);
  VectorPiece weight, bias;
  const auto load_ahead = [&](int slot) {
    if (kEarly && weighted) weight.load(p.weight, at.column(slot));
    if (kEarly && biased) bias.load(p.bias, at.column(slot));
  };
  load_ahead(0);

  Piece pieces[kSlots], seconds[kSlots];
  FP8_EACH(slot, kSlots) {
    pieces[slot] = load_piece(first, at.column(slot));
    if constexpr (has_second_input(op)) seconds[slot] = load_piece(second, at.column(slot));
    if constexpr (op == Op::kResidualRmsNorm) Half::add(pieces[slot], seconds[slot]);
  }

  if constexpr (op == Op::kResidualRmsNorm) {
    char* sum = p.sum.at(at.row_to_read);
    FP8_EACH(slot, kSlots) {
      if (at.owns(slot)) store_piece(sum, at.column(slot), pieces[slot]);
    }
  }

  constexpr bool kKeepPacked = kSlots == kMaxSlots || kVariant == Variant::kLean;
  with_statistics<op, Half, kKeepPacked>(p, at, pieces, [&](Standardizer standardizer, auto centre) {
    float my_scale = 0.f;
    FP8_EACH(slot, kSlots) {
      const auto reader = [&](const VectorPiece& loaded, const Vector& vector) {
        return [&](Values& out) {
          kEarly ? loaded.unpack<Half>(vector, out) : load_vector<Half>(vector, at.column(slot), out);
        };
      };
      const auto read_second = [&](Values& out) { Half::unpack(seconds[slot].pairs, out); };
      Values x;
      Half::unpack(pieces[slot].pairs, x);
      FP8_EACH(i, kPiece) x[i] = centre(x[i]);
      transform<op, Half>(p, standardizer, x, read_second, reader(weight, p.weight), reader(bias, p.bias));
      if (slot + 1 < kSlots) load_ahead(slot + 1);

      const float scale =
          scale_for(across_team(peak(x), [](float a, float b) { return larger(a, b); }), p.power_of_two);
      const Divisor divisor(scale);
      // Values of 16 bits often land on a tie, which only a true division gets right. A norm's are inexact anyway.
      if (!is_norm(op) || p.round_intermediate) {
        FP8_EACH(i, kPiece) x[i] = divisor.into(x[i]);
      } else {
        FP8_EACH(i, kPiece) x[i] = divisor.roughly_into(x[i]);
      }
      if (at.owns(slot)) store_codes(codes, at.column(slot), x);
      if (at.lane == slot) my_scale = scale;
    }
    if (at.lane < kSlots && at.owns(at.lane)) store_scale(p, at.row, at.group(at.lane), my_scale);
  });
}

template <Op op, class Half, int kSlots>
Kernel find_variant(Variant variant) {
  if constexpr (kSlots == 2) {
    if (variant == Variant::kLean) return produce<op, Half, kSlots, Variant::kLean>;
  }
  return variant == Variant::kPlain ? produce<op, Half, kSlots, Variant::kPlain>
                                    : produce<op, Half, kSlots, Variant::kGeneral>;
}

template <class Half>
Kernel find_kernel(Op op, const Plan& plan) {
  return with_constant(op, [&](auto constant) {
    constexpr Op kOp = decltype(constant)::value;
    if constexpr (is_norm(kOp)) {
      if (plan.slots == 2) return find_variant<kOp, Half, 2>(plan.variant);
      if (plan.slots == kMaxSlots) return find_variant<kOp, Half, kMaxSlots>(plan.variant);
    }
    return find_variant<kOp, Half, 1>(plan.variant);
  });
}

}  // namespace fp8
