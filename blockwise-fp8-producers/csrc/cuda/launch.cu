#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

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

}  // namespace

int count_gpus() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

void run_on_cuda(const Problem& p, int device, void* stream) {
  const Gpu& gpu = describe(device);
  const Plan plan = choose_plan(p.op, is_plain(p), p.padded_rows, p.groups, gpu.sms);
  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{plan.blocks,  plan.threads, 0, static_cast<cudaStream_t>(stream),
                                  &early_start, gpu.waits};
  check(cudaLaunchKernelEx(&config, (p.fp16 ? fp16_kernel : bf16_kernel)(p.op, plan), p, plan));
}

}  // namespace fp8
