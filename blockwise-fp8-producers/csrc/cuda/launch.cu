#include "choice.h"
#include "driver.h"
#include "kernels.h"

namespace fp8 {
namespace {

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

  launch(config, reinterpret_cast<const void*>(kernel), arguments);
}

}  // namespace fp8
