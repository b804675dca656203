// From a checked call to a backend: new buffers, copies of what cannot be walked in place, and the launch.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <limits>
#include <vector>

#include "call.h"

namespace fp8 {
namespace {

// A new tensor with the leading dims of `like`, and room for `padded_rows`.
Tensor allocate(const Argument& like, int64_t width, ScalarType dtype, int64_t padded_rows, bool column_major = false) {
  const int64_t axes = like.axes, flat[] = {padded_rows * width}, unit[] = {1};
  std::vector<int64_t> geometry(2 * axes);
  int64_t *sizes = geometry.data(), *strides = sizes + axes, step = column_major ? 1 : width;
  sizes[axes - 1] = width;
  strides[axes - 1] = column_major ? padded_rows : 1;
  for (int64_t axis = axes - 2; axis >= 0; step *= std::max<int64_t>(sizes[axis--], 1)) {
    sizes[axis] = like.sizes[axis];
    strides[axis] = step;
  }
  const bool padded = padded_rows != like.rows();
  const auto code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  const int32_t device_type = like.device == kCpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(padded ? 1 : axes, padded ? flat : sizes, padded ? unit : strides, code, device_type,
                               like.device, &handle) != AOTI_TORCH_SUCCESS) {
    // The stable ABI does not pass the reason on, and this is nearly always it.
    const std::string place = like.device == kCpu ? "CPU" : std::string(kOutOfMemoryError) + "CUDA";
    throw std::runtime_error(place + " out of memory: cannot allocate " + std::to_string(flat[0]) + " elements");
  }
  const Tensor storage(handle);
  if (!padded) return storage;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(handle, axes, sizes, strides, 0, &handle));
  return Tensor(handle);
}

Argument compact_like(const Argument& a) { return {a.name, allocate(a, a.width(), a.dtype, a.rows()), true}; }

// Replaces an input that the backends cannot walk by a copy.
Rows readable(Argument& input) {
  if (!input) return {};
  if (const std::optional<Rows> rows = input.as_aligned_rows()) return *rows;
  Argument copy = compact_like(input);
  torch::stable::copy_(*copy.tensor, *input.tensor);
  input = std::move(copy);
  return *input.as_aligned_rows();
}

// A buffer, or a stand-in for one that the backends cannot walk. If only some rows will be written, the stand-in starts
// as a copy, which carries the others back unchanged.
class Writable {
 public:
  Writable(Argument& buffer, bool only_some_rows) : buffer_(buffer) {
    if (!buffer || (rows_ = buffer.as_aligned_rows())) return;
    stand_in_ = compact_like(buffer);
    rows_ = stand_in_.as_aligned_rows();
    if (only_some_rows) torch::stable::copy_(*stand_in_.tensor, *buffer.tensor);
  }
  Rows rows() const { return rows_.value_or(Rows{}); }
  void finish() {
    if (stand_in_) torch::stable::copy_(*buffer_.tensor, *stand_in_.tensor);
  }

 private:
  Argument& buffer_;
  Argument stand_in_;
  std::optional<Rows> rows_;
};

// An unfused model clamps in the input's type.
float effective_limit(const Call& call) {
  if (!call.limit || *call.limit > std::numeric_limits<float>::max()) return INFINITY;
  const float limit = *call.limit;
  if (!(call.flags & kRoundIntermediate)) return limit;
  return call.first.dtype == ScalarType::Half ? float(torch::headeronly::Half(limit))
                                              : float(torch::headeronly::BFloat16(limit));
}

Counts describe_counts(const Call& call) {
  const Argument& counts = call.counts;
  return {counts.data,
          counts.step(0),
          uint32_t(counts.width()),
          counts.dtype == ScalarType::Long,
          bool(call.flags & kNewOutput),
          bool(call.flags & kNewScale)};
}

void launch(const Problem& problem, [[maybe_unused]] int32_t device) {
#ifdef CUDA_KERNEL
  if (device != kCpu) {
    std::optional<torch::stable::accelerator::DeviceGuard> guard;
    static const bool several = count_gpus() != 1;  // A single GPU is always the current one, and asking takes time.
    if (several && device != torch::stable::accelerator::getCurrentDeviceIndex()) guard.emplace(device);
    void* stream;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
    return run_on_cuda(problem, device, stream);
  }
#endif
  run_on_cpu(problem);
}

}  // namespace

bool needs_copies(const Call& call) {
  for (const Argument* a : {&call.first, &call.second, &call.weight, &call.bias, &call.output, &call.residual_out}) {
    if (*a && !a->as_aligned_rows()) return true;
  }
  return false;
}

void run(Call& call) {
  // Only memory of our own is padded. What lies between a given buffer's elements may be somebody's.
  const int64_t rows = call.rows(), padded_rows = call.column_major() && !call.output ? (rows + 3) / 4 * 4 : rows;
  if (!call.output) {
    const Argument& like = call.first;
    call.flags |= kNewOutput | kNewScale;
    call.output = {"output", allocate(like, call.width(), ScalarType::Float8_e4m3fn, padded_rows), true};
    call.scale = {"scale", allocate(like, call.scale_columns(), call.scale_dtype(), padded_rows, call.column_major()),
                  true};
  }
  if (call.op == Op::kResidualRmsNorm && !call.residual_out) call.residual_out = compact_like(call.first);
  if (rows == 0) return;

  Problem p{};
  p.op = call.op;
  p.fp16 = call.first.dtype == ScalarType::Half;
  p.power_of_two = call.flags & (kPowerOfTwo | kPacked);
  p.round_intermediate = call.flags & kRoundIntermediate;
  p.rows = rows, p.padded_rows = padded_rows, p.groups = call.groups();
  p.eps = call.eps, p.weight_offset = call.weight_offset, p.limit = effective_limit(call);
  p.first = readable(call.first);
  p.second = call.merged ? p.first : readable(call.second);
  if (call.merged) p.second.data += call.width() * call.first.itemsize;
  const Rows weights = readable(call.weight), biases = readable(call.bias);
  p.weight = {weights.data, call.weight.dtype == ScalarType::Float};
  p.bias = {biases.data, call.bias.dtype == ScalarType::Float};
  p.weight_stride = weights.stride;
  p.bias_stride = biases.stride;
  if (call.counts || call.op == Op::kAdaptiveLayerNorm) p.batch_rows = IntegerDivisor(rows / call.first.sizes[0]);
  if (call.counts) p.counts = describe_counts(call);
  Writable codes(call.output, bool(call.counts)), sum(call.residual_out, false);
  p.codes = codes.rows(), p.sum = sum.rows();
  const Argument& scale = call.scale;
  p.scales = {scale.data, scale.as_rows()->stride, scale.step(scale.axes - 1), bool(call.flags & kPacked)};
  if (rows == 1) p.codes.stride = call.width(), p.scales.row_stride = scale.itemsize;  // where its padding goes

  launch(p, call.first.device);
  codes.finish();
  sum.finish();
}

}  // namespace fp8
