// Launching the Hopper kernel.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../cuda/driver.h"
#include "shape.h"

#if __CUDA_ARCH__ == 900
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "Compile for sm_90a in place of sm_90, which lacks warpgroup matrix products."
#endif
#include "kernel.cuh"
#endif

namespace fp8::hopper {
namespace {

// It is empty on all other GPUs, where `has_kernel` keeps it from running.
template <typename B>
__global__ __launch_bounds__(kThreads, B::kBlocksPerSm) void hopper_product(const __grid_constant__ Product product,
                                                                            const __grid_constant__ Maps maps,
                                                                            const __grid_constant__ Room room) {
#if __CUDA_ARCH__ == 900
  multiply<B>(product, maps, room);
#endif
}

using Kernel = void (*)(Product, Maps, Room);

template <bool kIsDense, typename Out>
Kernel kernel_for(const Tiling& tiling) {
  if (is_flat(tiling)) return hopper_product<Build<true, 1, kIsDense, Out>>;
  if (tiling.parts == 1) return hopper_product<Build<false, 1, kIsDense, Out>>;
  return hopper_product<Build<false, 2, kIsDense, Out>>;
}

template <bool kIsDense>
Kernel kernel_for(Type out, const Tiling& tiling) {
  if (out == Type::kFloat) return kernel_for<kIsDense, float>(tiling);
  return out == Type::kHalf ? kernel_for<kIsDense, __half>(tiling) : kernel_for<kIsDense, __nv_bfloat16>(tiling);
}

const void* kernel_of(const Product& p) {
  const bool is_dense = p.grouping == Grouping::kDense;
  const Kernel kernel = is_dense ? kernel_for<true>(p.out.type, p.tiling) : kernel_for<false>(p.out.type, p.tiling);
  return reinterpret_cast<const void*>(kernel);
}

bool is_possible(const Product& p) {
  const Tiling& tiling = p.tiling;
  const bool is_dense = p.grouping == Grouping::kDense;
  const bool has_room_to_merge = tiling.stages * Room(tiling).tile_bytes >= kMergeBytes;
  const bool can_split = is_dense && tiling.parts == 1 && tiling.splits <= p.groups && has_room_to_merge;
  return (tiling.splits == 1 || can_split) && (!tiling.paired || (is_dense && tiling.parts == 2));
}

// Describes a tensor whose boxes have rows of 128 bytes, which are swizzled in shared memory.
void encode(CUtensorMap& map, const Operand& x, int experts, int rows, int columns, int box_rows) {
  static const auto encode_tiled = find_in_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const bool is_codes = x.type == Type::kE4m3;
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(experts)};
  const cuuint64_t strides[] = {cuuint64_t(x.row_stride), cuuint64_t(x.expert_stride)};
  const cuuint32_t box[] = {cuuint32_t(is_codes ? kGroup : kBoxColumns), cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  check(encode_tiled(&map, is_codes ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, x.data, sizes,
                     strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

}  // namespace

bool has_kernel() {
  cudaFuncAttributes code;
  const cudaError_t status = cudaFuncGetAttributes(&code, hopper_product<Build<true, 1, true, __nv_bfloat16>>);
  if (lacks_code(status)) {
    cudaGetLastError();
    return false;
  }
  check(status);
  return code.ptxVersion == 90;
}

int load_kernel(const Product& p) {
  if (!is_possible(p)) throw std::logic_error("the Hopper kernel cannot run this tiling");
  const void* kernel = kernel_of(p);
  int device;
  int shared_memory;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&shared_memory, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_memory));

  const unsigned cluster = cluster_of(p.tiling);
  cudaLaunchAttribute clustered{cudaLaunchAttributeClusterDimension};
  clustered.val.clusterDim = {cluster, 1, 1};
  const cudaLaunchConfig_t config{cluster, kThreads, Room(p.tiling).end, 0, &clustered, 1};
  int clusters;
  check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config));
  return clusters * cluster;
}

void run(const Product& p, int blocks, void* stream) {
  // Any call of the runtime gives a new thread its context, which the driver needs.
  cudaStreamCaptureStatus ignored;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &ignored));

  const Tiling& tiling = p.tiling;
  const int outer = p.grouping == Grouping::kCounts ? p.experts : 1;
  Maps maps{};
  encode(maps.codes, p.codes, outer, p.rows, p.groups * kGroup, tiling.tile_rows);
  encode(maps.weight, p.weight_codes, p.experts, p.columns, p.groups * kGroup, kGroup);
  if (tiling.staged) encode(maps.out, p.out, outer, p.rows, p.columns, kWarpRows);
  Room room(tiling);

  CUlaunchAttribute attributes[2]{};
  attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attributes[0].value.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attributes[1].value.clusterDim = {unsigned(cluster_of(tiling)), 1, 1};
  CUlaunchConfig config{};
  config.gridDimX = blocks;
  config.gridDimY = config.gridDimZ = 1;
  config.blockDimX = kThreads;
  config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = room.end;
  config.hStream = static_cast<CUstream>(stream);
  config.attrs = attributes;
  config.numAttrs = cluster_of(tiling) > 1 ? 2 : 1;
  void* arguments[] = {const_cast<Product*>(&p), &maps, &room};
  launch(config, kernel_of(p), arguments);
}

}  // namespace fp8::hopper
