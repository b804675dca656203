// A call's arguments, as torch hands them over.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <array>
#include <optional>
#include <utility>

#include "view.h"

namespace fp8 {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// The stable ABI has no exception types. A message that starts with one of these names the type that _dispatch.py
// raises.
constexpr char kValueError[] = "ValueError: ";
constexpr char kOutOfMemoryError[] = "OutOfMemoryError: ";

constexpr int32_t kCpu = -1;  // in place of a GPU's index

inline View view_of(const Tensor& t, bool written) {
  void* data = written ? t.mutable_data_ptr() : const_cast<void*>(t.const_data_ptr());
  int64_t stored_bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(t.get(), &stored_bytes));
  if (stored_bytes == 0) data = nullptr;  // A view of freed storage adds its offset to a null pointer.
  const auto shape = t.sizes();
  return View(static_cast<char*>(data), shape.size(), t.element_size(), shape.data(), t.strides().data());
}

// A tensor, or its absence, under the name that the user knows it by.
struct Argument : View {
  const char* name = nullptr;
  ScalarType dtype = ScalarType::Undefined;
  int32_t device = kCpu;
  std::optional<Tensor> tensor;  // absent in a direct call

  Argument() {}
  Argument(const char* name, View view, ScalarType dtype, int32_t device)
      : View(view), name(name), dtype(dtype), device(device) {}
  Argument(const char* name, Tensor t, bool written) : Argument(name, view_of(t, written), t.scalar_type(), kCpu) {
    if (t.is_cuda()) device = t.get_device_index();
    tensor = std::move(t);
  }

  explicit operator bool() const { return name != nullptr; }
};

// The bits of `flags`, which _layouts.py defines too. They are one argument because each one costs host time.
enum Flags : int64_t {
  kColumn = 1,
  kPacked = 2,
  kPowerOfTwo = 4,
  kRoundIntermediate = 8,
  // These two mark a buffer that _dispatch.py made to go with the user's other one.
  kNewOutput = 16,
  kNewScale = 32,
};

// After the first two, the fields have the order of an operator's arguments.
struct Call {
  Op op;
  bool merged = false;                   // `first` holds both inputs, side by side
  Argument first, second, weight, bias;  // an adaptive norm's gain and shift are its weight and bias
  double eps = 0, weight_offset = 0;
  std::optional<double> limit;
  Argument counts;
  int64_t flags = 0;
  Argument output, scale, residual_out;  // the first two come together

  // The three buffers, then the inputs.
  std::array<const Argument*, 8> tensors() const {
    return {&residual_out, &output, &scale, &first, &second, &weight, &bias, &counts};
  }
  int64_t rows() const { return first.rows(); }
  int64_t width() const { return merged ? first.width() / 2 : first.width(); }
  int64_t groups() const { return width() / kGroup; }
  bool column_major() const { return flags & (kColumn | kPacked); }
  int64_t scale_columns() const { return flags & kPacked ? (groups() + 3) / 4 : groups(); }
  ScalarType scale_dtype() const { return flags & kPacked ? ScalarType::Int : ScalarType::Float; }
};

// Throws, naming the argument, unless the call can run.
void check(const Call& call);
// Whether a tensor of a checked call lies so that the backends cannot walk it.
bool needs_copies(const Call& call);
// Runs a checked call, after giving it the buffers that it lacks.
void run(Call& call);

}  // namespace fp8
