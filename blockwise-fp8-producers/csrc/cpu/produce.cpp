// The CPU backend: a row at a time, on torch's threads, with no memory of its own.
#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include "../formulas.h"

namespace fp8 {
namespace {

using Group = float[kGroup];
constexpr int64_t kGroupsPerTask = 256;

template <class Element>
struct Format {
  static void load(const char* row, uint32_t group, Group& x) {
    FP8_EACH(i, kGroup) x[i] = reinterpret_cast<const Element*>(row)[size_t{group} * kGroup + i];
  }
  static void store(char* row, uint32_t group, const Group& x) {
    FP8_EACH(i, kGroup) reinterpret_cast<Element*>(row)[size_t{group} * kGroup + i] = Element(x[i]);
  }
  static void round(Group& x) {
    FP8_EACH(i, kGroup) x[i] = Element(x[i]);
  }
};

// The mean of `term(x)` over a row, summed in fp64.
template <class Half, class Term>
float row_mean(const char* row, uint32_t groups, Term term) {
  double partial[kGroup] = {}, total = 0;
  Group x;
  for (uint32_t group = 0; group < groups; ++group) {
    Half::load(row, group, x);
    FP8_EACH(i, kGroup) partial[i] += term(x[i]);
  }
  FP8_EACH(i, kGroup) total += partial[i];
  return total / (groups * kGroup);
}

template <Op op, class Half>
void produce_row(Problem p, uint32_t row) {
  if (op == Op::kAdaptiveLayerNorm) p.select_vectors(p.batch_rows.into(row));
  const char* source = p.first.at(row);
  Group x;
  if constexpr (op == Op::kResidualRmsNorm) {
    for (uint32_t group = 0; group < p.groups; ++group) {
      Group addend;
      Half::load(source, group, x);
      Half::load(p.second.at(row), group, addend);
      FP8_EACH(i, kGroup) x[i] += addend[i];
      Half::store(p.sum.at(row), group, x);
    }
    source = p.sum.at(row);
  }

  float mean = 0.f;
  Standardizer standardizer{};
  if constexpr (is_norm(op)) {
    if (is_layer_norm(op)) mean = row_mean<Half>(source, p.groups, [](float v) { return v; });
    const float variance = row_mean<Half>(source, p.groups, [mean](float v) { return (v - mean) * (v - mean); });
    standardizer.factor = inverse_deviation(variance, p.eps);
  }

  for (uint32_t group = 0; group < p.groups; ++group) {
    const auto second = [&](Group& out) { Half::load(p.second.at(row), group, out); };
    const auto reader = [group](Vector v) {
      return [=](Group& out) { (v.fp32 ? Format<float>::load : Half::load)(v.data, group, out); };
    };
    Half::load(source, group, x);
    if (is_layer_norm(op))
      FP8_EACH(i, kGroup) x[i] -= mean;
    transform<op, Half>(p, standardizer, x, second, reader(p.weight), reader(p.bias));
    const float scale = scale_for(peak(x), p.power_of_two);
    const Divisor divisor(scale);
    char* codes = p.codes.at(row) + size_t{group} * kGroup;
    FP8_EACH(i, kGroup) codes[i] = to_e4m3(divisor.into(x[i]));
    store_scale(p, row, group, scale);
  }
}

void pad_row(const Problem& p, uint32_t row, bool codes, bool scales) {
  if (codes) memset(p.codes.at(row), 0, size_t{p.groups} * kGroup);
  if (!scales) return;
  for (uint32_t group = 0; group < p.groups; ++group) store_scale(p, row, group, 1.f);
}

bool is_counted(const Problem& p, uint32_t row) {
  if (!p.counts.data) return true;
  const uint32_t expert = p.batch_rows.into(row);
  return row - expert * p.batch_rows.value < p.counted_rows(expert);
}

}  // namespace

void run_on_cpu(const Problem& p) {
  const auto produce = with_constant(p.op, [&](auto op) {
    return p.fp16 ? produce_row<op.value, Format<torch::headeronly::Half>>
                  : produce_row<op.value, Format<torch::headeronly::BFloat16>>;
  });
  torch::stable::parallel_for(0, p.rows, kGroupsPerTask / p.groups + 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (is_counted(p, row)) {
        produce(p, row);
      } else {
        pad_row(p, row, p.counts.fills_codes, p.counts.fills_scales);
      }
    }
  });
  for (uint32_t row = p.rows; row < p.padded_rows; ++row) pad_row(p, row, true, true);
}

}  // namespace fp8
