#include <cuda.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <unordered_map>

#include "choice.h"
#include "kernels.h"

namespace fp8 {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or torch would report it again, for its next kernel
  const bool too_old = status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction;
  throw std::runtime_error(std::string("cannot launch the FP8 producer: ") + cudaGetErrorString(status) +
                           (too_old ? " (it needs sm_80 or later, and a build for this GPU)" : ""));
}

// Built for the same architectures as the producers, so the driver picks the same one for it.
__global__ void probe() {}

struct Gpu {
  int index = -1, sms = 0;
  bool waits = false;  // whether its code has the wait that an early start needs
};

// A thread's first call here also makes the GPU's context current, which a launch through the driver needs.
const Gpu& describe(int index) {
  thread_local Gpu known[16];
  Gpu& gpu = known[index % 16];
  if (gpu.index != index) {
    int sms;
    cudaFuncAttributes code;
    check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, index));
    check(cudaFuncGetAttributes(&code, probe));
    gpu = {index, sms, code.ptxVersion >= 90};
  }
  return gpu;
}

// The driver takes this handle on every GPU, in place of a function.
CUfunction handle_of(const void* kernel) {
  thread_local std::unordered_map<const void*, cudaKernel_t> known;
  cudaKernel_t& handle = known[kernel];
  if (!handle) check(cudaGetKernel(&handle, kernel));
  return reinterpret_cast<CUfunction>(handle);
}

// The driver's launch is about 0.2 microseconds quicker than the runtime's. Linking to the driver instead would keep
// the library from loading on a machine without one.
decltype(&cuLaunchKernelEx) find_driver_launch() {
  constexpr unsigned kCudaVersion = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuLaunchKernelEx", &address, kCudaVersion, cudaEnableDefault));
  if (!address) check(cudaErrorInsufficientDriver);
  return reinterpret_cast<decltype(&cuLaunchKernelEx)>(address);
}

}  // namespace

int count_gpus() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

void run_on_cuda(const Problem& p, int device, void* stream) {
  run_plan(p, choose_plan(p, describe(device).sms), device, stream);
}

void run_plan(const Problem& p, const Plan& plan, int device, void* stream) {
  const auto kernel = (p.fp16 ? fp16_kernel : bf16_kernel)(p.op, plan.design.build);
  void* arguments[] = {const_cast<Problem*>(&p), const_cast<Plan*>(&plan)};

  CUlaunchAttribute early_start{};
  early_start.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early_start.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{};
  config.gridDimX = plan.blocks;
  config.gridDimY = config.gridDimZ = 1;
  config.blockDimX = plan.threads;
  config.blockDimY = config.blockDimZ = 1;
  config.hStream = static_cast<CUstream>(stream);
  config.attrs = &early_start;
  config.numAttrs = describe(device).waits && plan.design.early_start;

  static const auto launch = find_driver_launch();
  const CUresult status = launch(&config, handle_of(reinterpret_cast<const void*>(kernel)), arguments, nullptr);
  check(static_cast<cudaError_t>(status));  // The driver and the runtime number their errors alike.
}

}  // namespace fp8
