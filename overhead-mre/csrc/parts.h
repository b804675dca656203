// The two parts of a call that lie in files of their own.
#pragma once

#include <cstdint>

struct AtenTensorOpaque;

namespace overhead {

void guard_repeatedly(AtenTensorOpaque* tensor, int64_t times);

// Returns CUDA's error message, or null.
const char* launch_empty_kernel(const void* input, void* output, void* stream);

}  // namespace overhead
