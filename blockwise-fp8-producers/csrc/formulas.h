// What the producers compute, on N neighbouring elements of a row. Both backends run this code.
//
// `Half` is the input's type. Its `round(values)` rounds floats to that type in place.
#pragma once

#include "scalar.h"

#ifdef __CUDA_ARCH__
#define FP8_EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)
#else
#define FP8_EACH(i, n) for (int i = 0; i < (n); ++i)
#endif

namespace fp8 {

// A norm's first step is x * factor + shift.
struct Standardizer {
  float factor, shift;
};

FP8_INLINE float inverse_deviation(float variance, float eps) {
#ifdef __CUDA_ARCH__
  return rsqrtf(variance + eps);
#else
  return 1.f / sqrtf(variance + eps);
#endif
}

// Turns the first input, or the residual sum, into the values to quantise. `second`, `weight` and `bias` are functions
// that fill an array, so that nothing is converted before it is needed.
template <Op op, class Half, int N, class Second, class Weight, class Bias>
FP8_INLINE void transform(const Problem& p, Standardizer row, float (&x)[N], Second second, Weight weight, Bias bias) {
  [[maybe_unused]] float operand[N];
  if constexpr (is_norm(op)) {
    FP8_EACH(i, N) x[i] = is_layer_norm(op) ? fmaf(x[i], row.factor, row.shift) : x[i] * row.factor;
  }
  if constexpr (op == Op::kAdaptiveLayerNorm) {
    // In an unfused model, an fp32 gain makes the product fp32 too.
    const bool rounds_product = p.round_intermediate && !p.weight.fp32;
    if (p.round_intermediate) Half::round(x);
    weight(operand);
    FP8_EACH(i, N) operand[i] += 1.f;
    if (rounds_product) Half::round(operand);
    FP8_EACH(i, N) x[i] *= operand[i];
    if (rounds_product) Half::round(x);
  } else if constexpr (is_norm(op)) {
    if (p.weight.data) {
      weight(operand);
      if (p.weight_offset != 0.f) {
        FP8_EACH(i, N) operand[i] += p.weight_offset;
      } else if (op != Op::kLayerNorm && p.round_intermediate) {
        Half::round(x);  // Llama's RMSNorm rounds before its weight. Gemma's and LayerNorm do not.
      }
      FP8_EACH(i, N) x[i] *= operand[i];
    }
  }
  if (op == Op::kAdaptiveLayerNorm || (has_bias(op) && p.bias.data)) {
    bias(operand);
    FP8_EACH(i, N) x[i] += operand[i];
  }
  if constexpr (op == Op::kGelu) {
    if (p.round_intermediate) Half::round(x);
    FP8_EACH(i, N) x[i] = gelu_tanh(x[i]);
  }
  if constexpr (op == Op::kSiluMul) {
    second(operand);
    if (p.limit < INFINITY) {
      FP8_EACH(i, N) {
        x[i] = smaller(x[i], p.limit);
        operand[i] = larger(smaller(operand[i], p.limit), -p.limit);
      }
    }
    FP8_EACH(i, N) x[i] = silu(x[i]);
    if (p.round_intermediate) Half::round(x);
    FP8_EACH(i, N) x[i] *= operand[i];
  }
  if (op != Op::kQuantize && p.round_intermediate) Half::round(x);
}

// The largest magnitude, or NaN.
template <int N>
FP8_INLINE float peak(const float (&x)[N]) {
  float half[N / 2];
  FP8_EACH(i, N / 2) half[i] = larger(fabsf(x[i]), fabsf(x[i + N / 2]));
  if constexpr (N == 2) {
    return half[0];
  } else {
    return peak(half);
  }
}

// A peak that is not finite is its own scale, so that it stays visible.
FP8_INLINE float scale_for(float peak, bool power_of_two) {
  float scale = fmaxf(Divisor(kMaxCode).into(peak), kMinScale);
  if (power_of_two) scale = bits_as<float>((bits_as<uint32_t>(scale) + 0x7fffff) & kExponentBits);
  return peak < INFINITY ? scale : peak;
}

FP8_INLINE void store_scale(const Problem& p, uint32_t row, uint32_t group, float scale) {
  char* start = p.scales.data + row * p.scales.row_stride;
  if (!p.scales.packed) {
    *reinterpret_cast<float*>(start + group * p.scales.column_stride) = scale;
    return;
  }
  auto* word = reinterpret_cast<uint8_t*>(start + group / 4 * p.scales.column_stride);
  // Consumers take 1 to 254. A group with an inf or a NaN shows it in its codes.
  word[group % 4] = scale < INFINITY ? bits_as<uint32_t>(scale) >> 23 : 254;
  if (group == p.groups - 1) {
    FP8_EACH(byte, 4)
      if (byte > int(group % 4)) word[byte] = 0;
  }
}

}  // namespace fp8
