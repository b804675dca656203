#include "find.cuh"

fp8::Kernel fp8::fp16_kernel(Op op, Build build) { return find_kernel<Format<__half2>>(op, build); }
