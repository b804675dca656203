// The compiled kernels, by what they are for. Each input type has a file of its own, so that they compile in parallel.
#pragma once

#include "plan.h"

namespace fp8 {

using Kernel = void (*)(Problem, Plan);

// These give null for a build that was not compiled.
Kernel bf16_kernel(Op op, Build build);
Kernel fp16_kernel(Op op, Build build);

// `run_on_cuda`, for a plan that the caller made.
void run_plan(const Problem& problem, const Plan& plan, int device, void* stream);

}  // namespace fp8
