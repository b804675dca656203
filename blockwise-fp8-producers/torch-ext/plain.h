// Whether a call may skip what torch's dispatcher does before it reaches a backend. It asks torch's Python objects,
// since the stable ABI knows nothing of negated views, gradients, modes or version counters.
#pragma once

#include <Python.h>

#include <array>
#include <cstdint>

namespace fp8 {

// What we need of DLPack 1.3. torch's copy of its header is not among the stable ones.
struct DLTensor {
  void* data;
  int32_t device_type, device_index, axes;
  uint8_t type_code, bits;
  uint16_t lanes;
  int64_t *sizes, *strides;
  uint64_t byte_offset;
};

constexpr int32_t kDLCpu = 1, kDLCuda = 2;
constexpr int kMaxTensors = 6;  // in a call, as _direct.py knows too

// The Python function `enable`, by which _direct.py hands over what the others need. Until then nothing is plain.
PyObject* enable(PyObject* module, PyObject* arguments);

// False if a mode would miss the call, or if a tensor might carry a tangent. Ask this first.
bool unwatched();

// The tensors of one call. A false answer may leave a Python error set.
class PlainTensors {
 public:
  // Describes a tensor of no subclass, which has memory on the CPU or on a CUDA GPU. Otherwise it gives false.
  bool add(PyObject* tensor, DLTensor& view);
  // Whether none of them is negated or followed by autograd, and no tracer is at work.
  bool pass() const;

 private:
  std::array<PyObject*, kMaxTensors> distinct_;
  int count_ = 0;
};

// Tells autograd that a tuple of tensors was written to. It gives false if it sets a Python error.
bool increment_versions(PyObject* tensors);

}  // namespace fp8
