// The sizes that the producers and the product share.
#pragma once

#include <cstdint>

namespace fp8 {

constexpr int kGroup = 128;  // This many elements of a row share a scale.
constexpr int kWarp = 32;

constexpr uint32_t ceil_div(uint32_t a, uint32_t b) { return (a + b - 1) / b; }

}  // namespace fp8
