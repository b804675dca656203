#include "plain.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>

namespace fp8 {
namespace {

struct DLPackExchange {
  uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*view)(void* tensor, DLTensor* out);
};

// One of torch's functions. If it is C code of the expected kind, that is called directly, which halves its cost.
class Function {
 public:
  Function() = default;
  Function(PyObject* callable, int kind) : callable_(callable) {
    if (!PyCFunction_Check(callable) || PyCFunction_GetFlags(callable) != kind) return;
    code_ = PyCFunction_GetFunction(callable);
    self_ = PyCFunction_GetSelf(callable);
  }

  PyObject* operator()(PyObject* argument = nullptr) const {
    return code_ ? code_(self_, argument) : PyObject_CallFunctionObjArgs(callable_, argument, nullptr);
  }

 private:
  PyObject *callable_ = nullptr, *self_ = nullptr;
  PyCFunction code_ = nullptr;
};

// These are set by `enable`, and never released.
const DLPackExchange* exchange = nullptr;
PyObject *tensor_type, *parameter_type, *forward_ad_globals, *level_name, *guards, *examine;
Function dispatch_modes, function_mode, increment_version;

// No storage has a terabyte, so an address from here on is not a null pointer plus an offset.
constexpr uintptr_t kSurelyMemory = uintptr_t{1} << 40;

// Takes over the result of a call, and gives 1 if it is true, 0 if it is false, and -1 for an error.
int truth_of(PyObject* result) {
  const int truth = result ? PyObject_IsTrue(result) : -1;
  Py_DecRef(result);
  return truth;
}

// A zero tensor or a freed storage has a null pointer, to which a view adds its offset.
bool has_memory(PyObject* tensor, const DLTensor& view) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
  if (address >= kSurelyMemory) return true;
  PyObject* result = PyObject_CallMethod(tensor, "storage_offset", nullptr);
  const long long offset = result ? PyLong_AsLongLong(result) : -1;
  Py_DecRef(result);
  return view.data && offset >= 0 && address != static_cast<uintptr_t>(offset) * (view.bits / 8);
}

// Like `truth_of`, for whether any of a tuple of guards knows these tensors.
int any_guard_matches(PyObject* candidates, PyObject* tensors) {
  int found = 0;
  Py_IncRef(candidates);
  for (Py_ssize_t i = 0; found == 0 && i < PyTuple_Size(candidates); ++i) {
    found = truth_of(PyObject_CallObject(PyTuple_GetItem(candidates, i), tensors));
  }
  Py_DecRef(candidates);
  return found;
}

}  // namespace

PyObject* enable(PyObject*, PyObject* arguments) {
  PyObject *capsule, *modes, *mode, *increment;
  if (!PyArg_ParseTuple(arguments, "OOOO!OOOO!O", &capsule, &tensor_type, &parameter_type, &PyDict_Type,
                        &forward_ad_globals, &modes, &mode, &increment, &PyList_Type, &guards, &examine)) {
    return nullptr;
  }
  Py_IncRef(arguments);
  dispatch_modes = {modes, METH_NOARGS};
  function_mode = {mode, METH_NOARGS};
  increment_version = {increment, METH_O};
  level_name = PyUnicode_InternFromString("_current_level");
  if (!level_name) return nullptr;
  if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
    const auto* api = static_cast<DLPackExchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    if (api->major == 1 && api->view) exchange = api;
  }
  return PyBool_FromLong(exchange != nullptr);
}

bool unwatched() {
  if (!exchange || truth_of(dispatch_modes()) != 0 || truth_of(function_mode()) != 0) return false;
  PyObject* level = PyDict_GetItemWithError(forward_ad_globals, level_name);
  return level && PyLong_CheckExact(level) && PyLong_AsLong(level) < 0;
}

bool PlainTensors::add(PyObject* tensor, DLTensor& view) {
  // A subclass may override operators, so these are the only types that are taken.
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  if ((type != tensor_type && type != parameter_type) || exchange->view(tensor, &view) != 0) return false;
  if ((view.device_type != kDLCpu && view.device_type != kDLCuda) || !has_memory(tensor, view)) return false;
  if (std::count(distinct_.begin(), distinct_.begin() + count_, tensor)) return true;  // A guard refuses repeats.
  if (count_ == kMaxTensors) return false;
  distinct_[count_++] = tensor;
  return true;
}

bool PlainTensors::pass() const {
  const Py_ssize_t slot = 2 * count_ + aoti_torch_grad_mode_is_enabled();
  PyObject* tensors = PyTuple_New(count_);
  if (!tensors) return false;
  for (int i = 0; i < count_; ++i) {
    Py_IncRef(distinct_[i]);
    PyTuple_SetItem(tensors, i, distinct_[i]);
  }
  PyObject* candidates = PyList_GetItem(guards, slot);
  int verdict = candidates ? any_guard_matches(candidates, tensors) : -1;
  if (verdict == 0) verdict = truth_of(PyObject_CallFunction(examine, "nO", slot, tensors));
  Py_DecRef(tensors);
  return verdict == 1;
}

bool increment_versions(PyObject* tensors) {
  PyObject* result = increment_version(tensors);
  Py_DecRef(result);
  return result != nullptr;
}

}  // namespace fp8
