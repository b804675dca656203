// The compiled kernels, by what they are for. Each input type has a file of its own, so that they compile in parallel.
#pragma once

#include "plan.h"

namespace fp8 {

using Kernel = void (*)(Problem, Plan);

Kernel bf16_kernel(Op op, const Plan& plan);
Kernel fp16_kernel(Op op, const Plan& plan);

}  // namespace fp8
