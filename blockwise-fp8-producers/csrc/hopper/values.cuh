// Reading scales and biases in any of their types, and rounding results.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "../product.h"

namespace fp8::hopper {

// An e8m0 byte b is 2^(b - 127), and 255 is NaN. That of 0 is a subnormal in fp32.
__device__ inline float power_of_two(uint32_t byte) {
  return __uint_as_float(byte == 255 ? 0x7FC00000 : max(byte << 23, 1u << 22));
}

// Loads the values at these addresses, with all loads in flight together.
template <int kCount, typename Address>
__device__ void load_values(float (&values)[kCount], Type type, Address address_of) {
  const auto load_as = [&](auto stored, auto widen) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = widen(*reinterpret_cast<const decltype(stored)*>(address_of(i)));
  };
  const auto cast = [](auto value) { return float(value); };
  switch (type) {
    case Type::kFloat: return load_as(float{}, cast);
    case Type::kBFloat16: return load_as(__nv_bfloat16{}, cast);
    case Type::kHalf: return load_as(__half{}, cast);
    default: return load_as(uint8_t{}, [](uint8_t byte) { return power_of_two(byte); });
  }
}

// Returns a group's scale from a word whose bits are four e8m0 bytes.
__device__ inline float unpacked(float word, uint32_t group) {
  return power_of_two(__float_as_uint(word) >> group % 4 * 8 & 0xFF);
}

// Returns two 16-bit results in one word.
template <typename Out>
__device__ uint32_t rounded(float2 pair) {
  if constexpr (std::is_same_v<Out, __half>) {
    const __half2 halves = __float22half2_rn(pair);
    return reinterpret_cast<const uint32_t&>(halves);
  } else {
    const __nv_bfloat162 halves = __float22bfloat162_rn(pair);
    return reinterpret_cast<const uint32_t&>(halves);
  }
}

}  // namespace fp8::hopper
