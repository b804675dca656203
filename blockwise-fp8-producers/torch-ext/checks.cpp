// Everything that can be wrong with a call. These checks are in C++ because in Python they would take longer than the
// kernel.
#include <cmath>
#include <cstdio>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "call.h"

namespace fp8 {
namespace {

using std::to_string;

[[noreturn]] void refuse(const char* name, const std::string& complaint) {
  throw std::runtime_error(std::string(kValueError) + name + " " + complaint);
}

std::string list(const int64_t* values, int64_t count) {
  std::string text;
  for (int64_t i = 0; i < count; ++i) text += (i ? ", " : "") + to_string(values[i]);
  return "[" + text + "]";
}

std::string shape(const View& view) { return list(view.sizes, view.axes); }

std::string type_name(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::BFloat16: return "bfloat16";
    case ScalarType::Half: return "float16";
    case ScalarType::Float: return "float32";
    case ScalarType::Double: return "float64";
    case ScalarType::Int: return "int32";
    case ScalarType::Long: return "int64";
    case ScalarType::Byte: return "uint8";
    case ScalarType::Float8_e4m3fn: return "float8_e4m3fn";
    default: return torch::headeronly::toString(dtype);
  }
}

std::string device_name(const Argument& a) { return a.device == kCpu ? "cpu" : "cuda:" + to_string(a.device); }

// The messages are made apart from the checks, which are then small enough to be inlined.
[[noreturn, gnu::noinline]] void refuse_dtype(const Argument& a, ScalarType wanted, ScalarType other) {
  const std::string choices = type_name(wanted) + (other == wanted ? "" : " or " + type_name(other));
  refuse(a.name, "must be " + choices + ", got " + type_name(a.dtype));
}

[[noreturn, gnu::noinline]] void refuse_number(const char* name, double value, const char* rule) {
  char text[32];
  snprintf(text, sizeof text, "%g", value);
  refuse(name, std::string("must be ") + rule + ", got " + text);
}

void check_dtype(const Argument& a, ScalarType wanted, ScalarType other) {
  if (a.dtype != wanted && a.dtype != other) refuse_dtype(a, wanted, other);
}

void check_number(const char* name, double value, bool valid, const char* rule) {
  if (!valid) refuse_number(name, value, rule);
}

// A modulation is [B, dim], or has the input's dims with 1 for those in between.
void check_modulation(const Argument& first, const Argument& modulation) {
  if (first.axes < 2) refuse(first.name, "must have shape [batch, ..., dim], got " + shape(first));
  const int64_t batches = first.sizes[0], *sizes = modulation.sizes;
  const bool fits = (modulation.axes == 2 || modulation.axes == first.axes) && sizes[0] == batches &&
                    modulation.width() == first.width() &&
                    std::all_of(sizes + 1, sizes + modulation.axes - 1, [](int64_t size) { return size == 1; });
  if (fits) return;
  std::vector<int64_t> broadcast(first.axes, 1);
  broadcast.front() = batches;
  broadcast.back() = first.width();
  const int64_t flat[] = {batches, first.width()};
  const std::string other = first.axes == 2 ? "" : " or " + list(broadcast.data(), first.axes);
  refuse(modulation.name, "must have shape " + list(flat, 2) + other + ", got " + shape(modulation));
}

void check_counts(const Argument& first, const Argument& counts) {
  check_dtype(counts, ScalarType::Int, ScalarType::Long);
  if (first.axes != 3) refuse(first.name, "must have shape [experts, rows, dim] with counts, got " + shape(first));
  if (counts.axes != 1 || counts.width() != first.sizes[0]) {
    refuse(counts.name, "must have shape [" + to_string(first.sizes[0]) + "], got " + shape(counts));
  }
}

void check_inputs(const Call& call) {
  const Argument& first = call.first;
  check_dtype(first, ScalarType::BFloat16, ScalarType::Half);
  const int multiple = call.merged ? 2 * kGroup : kGroup;
  if (first.axes == 0 || first.width() == 0 || first.width() % multiple != 0) {
    refuse(first.name,
           "must have a last dim that is a positive multiple of " + to_string(multiple) + ", got " + shape(first));
  }
  if (is_norm(call.op) && call.groups() > kMaxNormGroups) {
    refuse(first.name,
           "must be at most " + to_string(kMaxNormGroups * kGroup) + " wide in a norm, got " + shape(first));
  }
  if (call.width() > std::numeric_limits<int32_t>::max() || (call.rows() + 3) * call.groups() > kMaxGroups) {
    refuse(first.name, "must have under 2^38 elements, and under 2^31 in a row, got " + shape(first));
  }
  if (call.second) {
    check_dtype(call.second, first.dtype, first.dtype);
    if (!same_shape(first, call.second)) {
      refuse(call.second.name,
             std::string("must have the shape of ") + first.name + ", " + shape(first) + ", got " + shape(call.second));
    }
  }
  for (const Argument* vector : {&call.weight, &call.bias}) {
    if (!*vector) continue;
    check_dtype(*vector, first.dtype, ScalarType::Float);
    if (call.op == Op::kAdaptiveLayerNorm) {
      check_modulation(first, *vector);
    } else if (vector->axes != 1 || vector->width() != call.width()) {
      refuse(vector->name, "must have shape [" + to_string(call.width()) + "], got " + shape(*vector));
    }
  }
  if (call.counts) check_counts(first, call.counts);
}

void check_options(const Call& call) {
  constexpr double kMax = std::numeric_limits<float>::max();
  check_number("eps", call.eps, call.eps >= 0 && call.eps <= kMax, "finite and not negative");
  check_number("weight_offset", call.weight_offset, std::fabs(call.weight_offset) <= kMax, "finite");
  check_number("weight_offset", call.weight_offset, call.weight || call.weight_offset == 0, "0 without a weight");
  if (call.limit) check_number("limit", *call.limit, *call.limit > 0, "positive, or None");
}

// A buffer has the input's leading dims, or those flattened into one.
void check_buffer(const Call& call, const Argument& buffer, ScalarType dtype, int64_t width) {
  check_dtype(buffer, dtype, dtype);
  const View& first = call.first;
  const bool alike = buffer.axes == first.axes && std::equal(first.sizes, first.sizes + first.axes - 1, buffer.sizes);
  if (!(alike || (buffer.axes == 2 && buffer.sizes[0] == call.rows())) || buffer.width() != width) {
    std::vector<int64_t> wanted(first.sizes, first.sizes + first.axes);
    wanted.back() = width;
    refuse(buffer.name, "must have shape " + list(wanted.data(), first.axes) + ", got " + shape(buffer));
  }
}

void check_scale_strides(const Call& call) {
  const Argument& scale = call.scale;
  const std::optional<Rows> rows = scale.as_rows();
  const bool fits = call.column_major() ? rows && (call.rows() == 1 || rows->stride == scale.itemsize)
                                        : scale.width() == 1 || scale.strides[scale.axes - 1] == 1;
  if (!fits || !rows || rows->skip) {
    refuse(scale.name, std::string("must be ") + (call.column_major() ? "column" : "row") +
                           "-major for this scale_layout, with evenly spaced rows; got strides " +
                           list(scale.strides, scale.axes));
  }
}

void check_overlaps(const Call& call) {
  const auto all = call.tensors();
  const bool in_place = call.residual_out && same_elements(call.residual_out, call.first);
  for (int i = 0; i < 3; ++i) {
    const Argument& buffer = *all[i];
    if (!buffer) continue;
    if (buffer.may_repeat())
      refuse(buffer.name, "overlaps itself: its strides are " + list(buffer.strides, buffer.axes));
    for (size_t j = i + 1; j < all.size(); ++j) {
      const Argument& other = *all[j];
      if (!other || !may_overlap(buffer, other)) continue;
      const bool is_input = &other == &call.first || &other == &call.second;
      if (in_place && &buffer == &call.residual_out && is_input && same_elements(buffer, other)) continue;
      refuse(buffer.name, std::string("overlaps ") + other.name);
    }
  }
}

}  // namespace

void check(const Call& call) {
  const Argument& first = call.first;
  for (const Argument* a : call.tensors()) {
    if (*a && a->device != first.device) {
      refuse(a->name, "is on " + device_name(*a) + ", but " + first.name + " is on " + device_name(first));
    }
  }
#ifndef CUDA_KERNEL
  if (first.device != kCpu)
    refuse(first.name, "is on " + device_name(first) + ", but this is the CPU build of the kernel");
#endif
  check_inputs(call);
  check_options(call);
  if (call.output) check_buffer(call, call.output, ScalarType::Float8_e4m3fn, call.width());
  if (call.scale) check_buffer(call, call.scale, call.scale_dtype(), call.scale_columns());
  if (call.residual_out) check_buffer(call, call.residual_out, first.dtype, call.width());
  if (call.rows() == 0) return;
  for (const Argument* a : call.tensors()) {
    if (*a && !a->data) refuse(a->name, "has no storage");
  }
  if (call.scale) check_scale_strides(call);
  check_overlaps(call);
}

}  // namespace fp8
