// The kernel that can run every call without counts. A team takes `kSlots` groups of one row, which stay in registers
// until they are written as codes.
#pragma once

#include "statistics.cuh"
#include "steps.cuh"

namespace fp8 {

template <Op op, class Half, int kSlots, Variant kVariant>
__global__ __maxnreg__(registers(op, {Walk::kRows, kVariant, kSlots})) void produce_rows(const Problem problem,
                                                                                         const Plan plan) {
  constexpr bool kPlain = kVariant != Variant::kGeneral;
  constexpr bool kStreaming = kVariant == Variant::kStreaming;
  constexpr bool kAdaptive = op == Op::kAdaptiveLayerNorm;
  Problem p = kPlain ? assuming_plain<op>(problem) : problem;
  if constexpr (kStreaming) p.first.skip = p.second.skip = p.codes.skip = p.sum.skip = 0;
  const Place at(plan, p.rows, p.padded_rows, p.groups);
  const uint32_t batch = kAdaptive ? p.batch_rows.into(at.row_to_read) : 0;
  if constexpr (kAdaptive) p.select_vectors(batch);
  const bool weighted = kAdaptive || (is_norm(op) && p.weight.data);
  const bool biased = kAdaptive || (has_bias(op) && p.bias.data);
  const char* first = p.first.at(at.row_to_read);
  const char* second = has_second_input(op) ? p.second.at(at.row_to_read) : nullptr;
  char* codes = p.codes.at(at.row);
  if constexpr (kStreaming) {
    prefetch_ahead<op, kSlots>(p, plan, at, at.row, first, second);
  } else if (plan.design.prefetch_own) {
    prefetch_groups<kSlots>(at, first, 2);
    if constexpr (has_second_input(op)) prefetch_groups<kSlots>(at, second, 2);
  }
  if (!kStreaming && at.row == batch * p.batch_rows.value) {
    if (weighted) prefetch_groups<kSlots>(at, p.weight.data, p.weight.fp32 ? 4 : 2);
    if (biased) prefetch_groups<kSlots>(at, p.bias.data, p.bias.fp32 ? 4 : 2);
  }
  wait_for_earlier_kernels();
  if (at.pads) fill_padding(p, at, at.row, codes);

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

  constexpr bool kKeepPacked = kSlots == kMaxSlots || kVariant == Variant::kLean || kStreaming;
  __shared__ GroupSums shared[terms_of(op)];
  with_statistics<op, Half, kKeepPacked>(p, at, pieces, shared, [&](Standardizer standardizer, auto centre) {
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

      const float scale = divide_by_scale<op>(p, team_peak(x), x);
      if (at.owns(slot)) store_codes(codes, at.column(slot), x);
      if (at.lane == slot) my_scale = scale;
    }
    if (at.lane < kSlots && at.owns(at.lane)) store_scale(p, at.row, at.group(at.lane), my_scale);
  });
}

}  // namespace fp8
