// Arithmetic on one float, for both backends.
#pragma once

#include <cmath>
#include <cstring>

#include "problem.h"

namespace fp8 {

constexpr float kMaxCode = 448.f;
constexpr float kMinScale = 1e-12f;
constexpr float kLog2E = 1.4426950408889634f;
constexpr uint32_t kExponentBits = 0x7f800000;

template <class To, class From>
FP8_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Unlike fmaxf and fminf, these two keep a NaN.
FP8_INLINE float larger(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

FP8_INLINE float smaller(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

// To one ulp on a GPU.
FP8_INLINE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.f / x;
#endif
}

// x / (1 + 2^exponent). SiLU and GELU both have this form, which loses no digits in their negative tails.
FP8_INLINE float gated(float x, float exponent) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return x * reciprocal(1.f + exponent);
#else
  return x / (1.f + exp2f(exponent));
#endif
}

FP8_INLINE float silu(float x) { return gated(x, -kLog2E * x); }

// x (1 + tanh u) / 2 = x / (1 + exp(-2u)), where u = sqrt(2 / pi) (x + 0.044715 x^3).
FP8_INLINE float gelu_tanh(float x) {
  constexpr float kLinear = -2 * 0.7978845608028654 * kLog2E, kCubic = kLinear * 0.044715;
  return gated(x, x * (kCubic * (x * x) + kLinear));
}

// Division by one positive number, rounded as IEEE division is wherever e4m3 can tell. On a GPU these are the steps of
// the hardware's own division, with the reciprocal taken once: 3 instructions for each quotient.
class Divisor {
 public:
#ifdef __CUDA_ARCH__
  // Capped, because x / inf must be 0 and not 0 * inf.
  FP8_INLINE explicit Divisor(float value) : value_(fminf(value, 3e38f)), inverse_(reciprocal(value)) {
    inverse_ = fmaf(fmaf(-value_, inverse_, 1.f), inverse_, inverse_);
  }

  FP8_INLINE float roughly_into(float x) const { return x * inverse_; }

  FP8_INLINE float into(float x) const {
    const float estimate = roughly_into(x);
    return fmaf(-fmaf(estimate, value_, -x), inverse_, estimate);  // with these signs, -0 stays -0
  }

 private:
  float value_, inverse_;
#else
  FP8_INLINE explicit Divisor(float value) : value_(value) {}
  FP8_INLINE float roughly_into(float x) const { return into(x); }
  FP8_INLINE float into(float x) const { return x / value_; }

 private:
  float value_;
#endif
};

// The nearest e4m3 code, ties to even, saturating at 448.
FP8_INLINE uint32_t to_e4m3(float x) {
  constexpr uint32_t kMinNormal = (127 - 6) << 23;
  const float magnitude = smaller(fabsf(x), kMaxCode);
  uint32_t binade = bits_as<uint32_t>(magnitude) & kExponentBits;
  binade = binade < kMinNormal ? kMinNormal : binade;
  // The last bit of this float is worth one e4m3 step, so adding it rounds, and leaves the count of steps in its
  // mantissa.
  const uint32_t rounder = binade + (20 << 23);
  const uint32_t steps = bits_as<uint32_t>(magnitude + bits_as<float>(rounder)) - rounder;
  const uint32_t code = steps + ((binade - kMinNormal) >> 20);
  return x != x ? 0x7f : code | (bits_as<uint32_t>(x) >> 24 & 0x80);
}

}  // namespace fp8
