#include "kernel.cuh"

fp8::Kernel fp8::bf16_kernel(Op op, const Plan& plan) { return find_kernel<Format<__nv_bfloat162>>(op, plan); }
