// A call's arguments, as torch hands them over.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <utility>

#include "view.h"

namespace fp8 {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// A tensor, or its absence, under the name that the user knows it by. Each question to torch is asked once.
struct Argument : View {
  const char* name = "";
  std::optional<Tensor> tensor;
  ScalarType dtype = ScalarType::Undefined;
  int32_t device_type = 0, device_index = 0;

  Argument() : View{} {}
  Argument(const char* name, std::optional<Tensor> given, bool written = false)
      : View{}, name(name), tensor(std::move(given)) {
    if (!tensor) return;
    const auto shape = tensor->sizes();
    axes = shape.size(), sizes = shape.data(), strides = tensor->strides().data();
    dtype = tensor->scalar_type(), itemsize = tensor->element_size();
    data = static_cast<char*>(written ? tensor->mutable_data_ptr() : const_cast<void*>(tensor->const_data_ptr()));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor->get(), &device_type));
    device_index = tensor->get_device_index();
  }

  explicit operator bool() const { return tensor.has_value(); }
};

// The bits of `flags`, which _layouts.py defines too. They are one argument because each one costs host time.
enum Flags : int64_t { kColumn = 1, kPacked = 2, kPowerOfTwo = 4, kRoundIntermediate = 8 };

struct Call {
  Op op;
  bool merged = false;  // `first` holds both inputs, side by side
  int64_t flags = 0;
  Argument first, second, weight, bias;
  double eps = 0, weight_offset = 0;
  std::optional<double> limit;
  Argument output, scale, residual_out;  // all that the op writes, or none

  int64_t rows() const { return first.rows(); }
  int64_t width() const { return merged ? first.width() / 2 : first.width(); }
  int64_t groups() const { return width() / kGroup; }
  bool column_major() const { return flags & (kColumn | kPacked); }
  int64_t scale_columns() const { return flags & kPacked ? (groups() + 3) / 4 : groups(); }
  ScalarType scale_dtype() const { return flags & kPacked ? ScalarType::Int : ScalarType::Float; }
};

// Throws, naming the argument, unless the call can run.
void check(const Call& call);
// Runs a checked call. If it has no buffers, it is given new ones.
void run(Call& call);

}  // namespace fp8
