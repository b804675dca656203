// From a build to its kernel. This is where the kernels are instantiated.
#pragma once

#include <iterator>

#include "choice.h"
#include "counted.cuh"
#include "kernels.h"
#include "rows.cuh"
#include "strips.cuh"
#include "warps.cuh"

namespace fp8 {

// benchmarks/any_design.py defines this.
#ifdef FP8_EVERY_BUILD
constexpr bool kEveryBuild = true;
#else
constexpr bool kEveryBuild = false;
#endif

constexpr Build kBuilds[] = {
    {Walk::kRows, Variant::kPlain, 1},       {Walk::kRows, Variant::kPlain, 2},
    {Walk::kRows, Variant::kPlain, 4},       {Walk::kRows, Variant::kGeneral, 1},
    {Walk::kRows, Variant::kGeneral, 2},     {Walk::kRows, Variant::kGeneral, 4},
    {Walk::kRows, Variant::kLean, 2},        {Walk::kRows, Variant::kStreaming, 1},
    {Walk::kRows, Variant::kStreaming, 2},   {Walk::kRows, Variant::kStreaming, 4},
    {Walk::kStrips, Variant::kStreaming, 2}, {Walk::kStrips, Variant::kPlain, 1},
    {Walk::kStrips, Variant::kPlain, 2},     {Walk::kWarps, Variant::kPlain, 1},
    {Walk::kCounted, Variant::kPlain, 1},    {Walk::kCounted, Variant::kGeneral, 1},
};

template <Op op, class Half, Walk kWalk, Variant kVariant, int kSlots>
Kernel instantiate() {
  if constexpr (kWalk == Walk::kRows) {
    return produce_rows<op, Half, kSlots, kVariant>;
  } else if constexpr (kWalk == Walk::kStrips) {
    return produce_strips<op, Half, kSlots, kVariant>;
  } else if constexpr (kWalk == Walk::kWarps) {
    return produce_warps<op, Half>;
  } else {
    return produce_counted<op, Half, kVariant>;
  }
}

template <Op op, class Half, size_t kIndex = 0>
Kernel find_build(Build wanted) {
  if constexpr (kIndex == std::size(kBuilds)) {
    return nullptr;
  } else {
    constexpr Build kBuild = kBuilds[kIndex];
    if constexpr (exists(op, kBuild) && (kEveryBuild || is_chosen(op, kBuild))) {
      if (wanted == kBuild) return instantiate<op, Half, kBuild.walk, kBuild.variant, kBuild.slots>();
    }
    return find_build<op, Half, kIndex + 1>(wanted);
  }
}

template <class Half>
Kernel find_kernel(Op op, Build build) {
  return with_constant(op, [&](auto constant) { return find_build<decltype(constant)::value, Half>(build); });
}

}  // namespace fp8
