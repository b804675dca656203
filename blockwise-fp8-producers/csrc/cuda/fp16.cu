#include "kernel.cuh"

fp8::Kernel fp8::fp16_kernel(Op op, const Plan& plan) { return find_kernel<Format<__half2>>(op, plan); }
