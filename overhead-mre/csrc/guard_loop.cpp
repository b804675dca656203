#include <c10/core/DeviceGuard.h>

#include "parts.h"

void overhead::guard_repeatedly(const c10::Device& device, int64_t times) {
  for (int64_t i = 0; i < times; ++i) {
    const c10::DeviceGuard guard(device);
    // No instruction, but the compiler must run it each time, and assume that it reads the guard.
    asm volatile("" : : "r"(&guard) : "memory");
  }
}
