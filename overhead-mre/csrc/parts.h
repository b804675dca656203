// The two parts of a call that need no tensor.
#pragma once

#include <cstdint>

namespace c10 {
struct Device;
}

namespace overhead {

void guard_repeatedly(const c10::Device& device, int64_t times);

// Returns CUDA's error message, or null.
const char* launch_empty_kernel(const void* input, void* output, void* stream);

}  // namespace overhead
