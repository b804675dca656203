// Calling CUDA's driver. Linking to it would keep the library from loading on a machine without one.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <unordered_map>

namespace fp8 {

inline bool lacks_code(cudaError_t status) {
  return status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction;
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or torch would report it again, for its next kernel
  throw std::runtime_error(std::string("cannot launch the FP8 kernel: ") + cudaGetErrorString(status) +
                           (lacks_code(status) ? " (it needs sm_80 or later, and a build for this GPU)" : ""));
}

// The driver and the runtime number their errors alike.
inline void check(CUresult status) { check(static_cast<cudaError_t>(status)); }

template <typename Function>
Function* find_in_driver(const char* name) {
  constexpr unsigned kCudaVersion = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kCudaVersion, cudaEnableDefault));
  if (!address) check(cudaErrorInsufficientDriver);
  return reinterpret_cast<Function*>(address);
}

// The driver's launch is about 0.2 microseconds quicker than the runtime's. The thread must have a current context.
inline void launch(const CUlaunchConfig& config, const void* kernel, void** arguments) {
  static const auto launch_kernel = find_in_driver<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
  // The driver takes this handle on every GPU, in place of a function.
  thread_local std::unordered_map<const void*, cudaKernel_t> known;
  cudaKernel_t& handle = known[kernel];
  if (!handle) check(cudaGetKernel(&handle, kernel));
  check(launch_kernel(&config, reinterpret_cast<CUfunction>(handle), arguments, nullptr));
}

}  // namespace fp8
