#include "find.cuh"

fp8::Kernel fp8::bf16_kernel(Op op, Build build) { return find_kernel<Format<__nv_bfloat162>>(op, build); }
