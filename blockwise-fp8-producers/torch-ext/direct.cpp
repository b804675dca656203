// The library's Python module. Its one job is a call with all buffers that skips torch's dispatcher, which would cost
// as much as the launch. It sees tensors through DLPack's C exchange API, which is stable too.
//
// It declines whatever is out of the ordinary, errors included. The operator then deals with the call.
#include <Python.h>

#include <cstring>
#include <stdexcept>

#include "producers.h"

namespace fp8 {
namespace {

// What we need of DLPack 1.3. torch's copy of its header is not among the stable ones.
struct DLTensor {
  void* data;
  int32_t device_type, device_index, axes;
  uint8_t type_code, bits;
  uint16_t lanes;
  int64_t *sizes, *strides;
  uint64_t byte_offset;
};

struct DLPackExchange {
  uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*view)(void* tensor, DLTensor* out);
};

constexpr int32_t kDLCpu = 1, kDLCuda = 2;

ScalarType dtype_of(const DLTensor& t) {
  constexpr int kInt = 0, kFloat = 2, kBfloat = 4, kE4m3fn = 10;
  switch (t.type_code << 8 | t.bits) {
    case kInt << 8 | 32: return ScalarType::Int;
    case kFloat << 8 | 16: return ScalarType::Half;
    case kFloat << 8 | 32: return ScalarType::Float;
    case kBfloat << 8 | 16: return ScalarType::BFloat16;
    case kE4m3fn << 8 | 8: return ScalarType::Float8_e4m3fn;
    default: return ScalarType::Undefined;
  }
}

// Set once, by `enable`. A subclass may override operators, so these are the only types that are taken.
const DLPackExchange* exchange = nullptr;
PyObject *tensor_type = nullptr, *parameter_type = nullptr;

void require(bool condition) {
  if (!condition) throw std::invalid_argument("declined");
}

// Reads `(index, leading, *others)` as `(*leading, *others)`, which Python would take longer to make.
struct TupleReader {
  PyObject *tuple, *leading = PyTuple_GetItem(tuple, 1);
  Py_ssize_t count = leading ? PyTuple_Size(leading) : -1, position = 0;

  PyObject* peek() const {
    require(count >= 0);
    PyObject* item =
        position < count ? PyTuple_GetItem(leading, position) : PyTuple_GetItem(tuple, 2 + position - count);
    require(item);
    return item;
  }
  PyObject* take() {
    PyObject* item = peek();
    ++position;
    return item;
  }
  bool skip_none() { return peek() == Py_None && ++position; }

  Argument input(const char* name) {
    PyObject* item = take();
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(item));
    DLTensor t{};
    require((type == tensor_type || type == parameter_type) && exchange->view(item, &t) == 0);
    require(t.data && t.axes && t.strides && (t.device_type == kDLCpu || t.device_type == kDLCuda));
    const View view{static_cast<char*>(t.data) + t.byte_offset, t.axes, t.bits / 8, t.sizes, t.strides};
    return {name, view, dtype_of(t), t.device_type == kDLCuda ? t.device_index : kCpu};
  }
  Argument buffer(const char* name) { return input(name); }
  Argument optional_input(const char* name) { return skip_none() ? Argument{} : input(name); }

  double number() {
    PyObject* item = take();
    require(PyFloat_CheckExact(item) || PyLong_CheckExact(item));
    const double value = PyFloat_AsDouble(item);
    require(value != -1 || !PyErr_Occurred());
    return value;
  }
  std::optional<double> optional_number() { return skip_none() ? std::nullopt : std::optional(number()); }
  int64_t integer() { return number(); }
};

// A launch blocks while the GPU's queue is full, and the CPU backend takes its time.
struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

PyObject* try_into(PyObject*, PyObject* arguments) {
  try {
    const Producer& producer = kProducers.at(PyLong_AsSize_t(PyTuple_GetItem(arguments, 0)));
    Call call = read_call(producer, Given::kAll, TupleReader{arguments});
    check(call);
    require(!needs_copies(call));
    const WithoutGil unlocked;
    run(call);
  } catch (const std::exception&) {  // Nothing has been written.
    PyErr_Clear();
    return PyBool_FromLong(false);
  }
  return PyBool_FromLong(true);  // Py_RETURN_TRUE from a newer Python's headers would not count the reference
}

PyObject* enable(PyObject*, PyObject* arguments) {
  PyObject *capsule, *tensor, *parameter;
  if (!PyArg_ParseTuple(arguments, "OOO", &capsule, &tensor, &parameter)) return nullptr;
  if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
    exchange = static_cast<DLPackExchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    if (exchange->major == 1 && exchange->view) {
      Py_IncRef(tensor_type = tensor);
      Py_IncRef(parameter_type = parameter);
    }
  }
  return PyBool_FromLong(tensor_type != nullptr);
}

PyObject* index_of(PyObject*, PyObject* arguments) {
  const char* name;
  if (!PyArg_ParseTuple(arguments, "s", &name)) return nullptr;
  for (size_t index = 0; index < kProducers.size(); ++index) {
    if (std::strcmp(kProducers[index].name, name) == 0) return PyLong_FromSize_t(index);
  }
  return PyErr_Format(PyExc_KeyError, "%s", name);
}

PyMethodDef methods[] = {
    {"enable", enable, METH_VARARGS, "enable(exchange_api, Tensor, Parameter): whether calls may now be taken."},
    {"index_of", index_of, METH_VARARGS, "index_of(name): a producer's number."},
    {"try_into", try_into, METH_VARARGS, "try_into(index, leading, flags, *buffers): whether it ran the call."},
    {},
};

}  // namespace
}  // namespace fp8

// In place of REGISTER_EXTENSION, whose module is empty.
#define FP8_MODULE_NAMED(name)                                                            \
  PyMODINIT_FUNC PyInit_##name() {                                                        \
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, #name, nullptr, 0, fp8::methods}; \
    return PyModule_Create(&module);                                                      \
  }
#define FP8_MODULE(name) FP8_MODULE_NAMED(name)
FP8_MODULE(TORCH_EXTENSION_NAME)
