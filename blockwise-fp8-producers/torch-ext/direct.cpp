// The library's Python module, which takes plain calls. One with all its buffers skips torch's dispatcher, which would
// cost as much as the launch. One that needs new tensors goes to an operator's `plain` overload. It sees tensors
// through DLPack's C exchange API, which is stable too.
//
// It declines whatever is out of the ordinary, errors included. The default overload then deals with the call.
#include <cstring>

#include "plain.h"
#include "producers.h"
#include "python.h"

namespace fp8 {
namespace {

ScalarType dtype_of(const DLTensor& t) {
  constexpr int kInt = 0, kFloat = 2, kBfloat = 4, kE4m3fn = 10;
  switch (t.type_code << 8 | t.bits) {
    case kInt << 8 | 32: return ScalarType::Int;
    case kInt << 8 | 64: return ScalarType::Long;
    case kFloat << 8 | 16: return ScalarType::Half;
    case kFloat << 8 | 32: return ScalarType::Float;
    case kBfloat << 8 | 16: return ScalarType::BFloat16;
    case kE4m3fn << 8 | 8: return ScalarType::Float8_e4m3fn;
    default: return ScalarType::Undefined;
  }
}

// The items of a request, which _producers.py makes. Only the op with a sum has the last.
enum Item : Py_ssize_t { kLeading, kOutput, kScale, kLayout, kPowerOfTwoOption, kRoundOption, kResidualOut };

// Reads a request in the order of the operator's schema. It declines without throwing, which would take microseconds.
class RequestReader {
 public:
  RequestReader(PyObject* request, Given given)
      : request_(request), leading_(PyTuple_GetItem(request, kLeading)), buffers_(given == Given::kSum ? 2 : 0) {}

  // Ask this after reading everything.
  bool declined() const { return declined_ || !tensors_.pass(); }

  Argument input(const char* name) { return tensor(name, take()); }
  Argument optional_input(const char* name) {
    PyObject* item = take();
    return item == Py_None ? Argument{} : tensor(name, item);
  }
  Argument buffer(const char* name) {
    constexpr Item kBuffers[] = {kOutput, kScale, kResidualOut};
    return tensor(name, PyTuple_GetItem(request_, kBuffers[buffers_++]));
  }
  double number() { return to_number(take()); }
  std::optional<double> optional_number() {
    PyObject* item = take();
    return item == Py_None ? std::nullopt : std::optional(to_number(item));
  }
  int64_t flags() {
    return layout() | option(kPowerOfTwoOption, kPowerOfTwo) | option(kRoundOption, kRoundIntermediate);
  }

 private:
  PyObject* take() { return PyTuple_GetItem(leading_, position_++); }

  bool accept(bool condition) {
    declined_ = declined_ || !condition;
    return !declined_;
  }

  Argument tensor(const char* name, PyObject* item) {
    DLTensor t{};
    if (declined_ || !accept(item && tensors_.add(item, t) && t.axes && t.strides)) return {};
    const View view{static_cast<char*>(t.data) + t.byte_offset, t.axes, t.bits / 8, t.sizes, t.strides};
    return {name, view, dtype_of(t), t.device_type == kDLCuda ? t.device_index : kCpu};
  }

  double to_number(PyObject* item) {
    if (!accept(item && (PyFloat_CheckExact(item) || PyLong_CheckExact(item)))) return 0;
    const double value = PyFloat_AsDouble(item);
    accept(value != -1 || !PyErr_Occurred());
    return value;
  }

  int64_t option(Item place, Flags flag) {
    PyObject* item = PyTuple_GetItem(request_, place);
    accept(item == Py_True || item == Py_False);
    return item == Py_True ? flag : 0;
  }

  int64_t layout() {
    PyObject* item = PyTuple_GetItem(request_, kLayout);
    if (!accept(item && PyUnicode_CheckExact(item))) return 0;
    if (PyUnicode_CompareWithASCIIString(item, "row") == 0) return 0;
    if (PyUnicode_CompareWithASCIIString(item, "column") == 0) return kColumn;
    accept(PyUnicode_CompareWithASCIIString(item, "packed_ue8m0") == 0);
    return kPacked;
  }

  PyObject *request_, *leading_;
  PlainTensors tensors_;
  Py_ssize_t buffers_, position_ = 0;
  bool declined_ = false;
};

// The items of a producer's `self`, as `shortcut` puts them together.
enum Bound : Py_ssize_t { kIndex, kOtherwise, kPlainFresh, kPlainSumInto };

// Which buffers a request brings, if some overload takes just those.
std::optional<Given> given_in(const Producer& producer, PyObject* request) {
  if (PyTuple_Size(request) != kResidualOut + producer.has_sum()) return std::nullopt;
  const auto has = [&](Item place) { return PyTuple_GetItem(request, place) != Py_None; };
  const bool output = has(kOutput), sum = producer.has_sum() ? has(kResidualOut) : output;
  if (has(kScale) != output || (output && !sum)) return std::nullopt;
  return output ? Given::kAll : sum ? Given::kSum : Given::kNone;
}

// Each of the next two gives the results, or null if nothing has been written.
PyObject* run_directly(Call& call, PyObject* request) {
  try {
    check(call);
    if (needs_copies(call)) return nullptr;
    const WithoutGil unlocked;
    run(call);
  } catch (const std::exception&) {
    return nullptr;
  }
  PyObject *output = PyTuple_GetItem(request, kOutput), *scale = PyTuple_GetItem(request, kScale);
  return call.residual_out ? PyTuple_Pack(3, PyTuple_GetItem(request, kResidualOut), output, scale)
                           : PyTuple_Pack(2, output, scale);
}

PyObject* run_operator(const Call& call, PyObject* request, PyObject* self) {
  const long long flags = call.flags;
  PyObject* sum = call.residual_out ? PyTuple_GetItem(request, kResidualOut) : nullptr;
  const Owned rest(sum ? Py_BuildValue("(LO)", flags, sum) : Py_BuildValue("(L)", flags));
  const Owned arguments(rest ? PySequence_Concat(PyTuple_GetItem(request, kLeading), rest.get()) : nullptr);
  if (!arguments) return nullptr;
  Owned results(PyObject_CallObject(PyTuple_GetItem(self, sum ? kPlainSumInto : kPlainFresh), arguments.get()));
  if (!results || !sum) return results.release();
  return PyTuple_Pack(3, sum, PyTuple_GetItem(results.get(), 0), PyTuple_GetItem(results.get(), 1));
}

PyObject* produce(PyObject* self, PyObject* request) {
  const Producer& producer = kProducers[PyLong_AsSize_t(PyTuple_GetItem(self, kIndex))];
  if (const std::optional<Given> given = given_in(producer, request); given && unwatched()) {
    RequestReader reader(request, *given);
    Call call = read_call(producer, *given, reader);
    if (!reader.declined()) {
      Owned results(given == Given::kAll ? run_directly(call, request) : run_operator(call, request, self));
      if (results) return given == Given::kNone || increment_versions(results.get()) ? results.release() : nullptr;
    }
  }
  // The default overload raises a call's own errors again, but not an interrupt or a lack of memory for Python.
  if (PyErr_Occurred() && (!PyErr_ExceptionMatches(PyExc_Exception) || PyErr_ExceptionMatches(PyExc_MemoryError))) {
    return nullptr;
  }
  PyErr_Clear();
  return PyObject_CallObject(PyTuple_GetItem(self, kOtherwise), request);
}

PyMethodDef produce_method = {"produce", produce, METH_VARARGS, "produce(*request): the producer's results."};

PyObject* shortcut(PyObject*, PyObject* arguments) {
  const char* name;
  PyObject *otherwise, *fresh, *sum_into;
  if (!PyArg_ParseTuple(arguments, "sOOO", &name, &otherwise, &fresh, &sum_into)) return nullptr;
  for (size_t index = 0; index < kProducers.size(); ++index) {
    if (std::strcmp(kProducers[index].name, name) != 0) continue;
    const Owned self(Py_BuildValue("nOOO", static_cast<Py_ssize_t>(index), otherwise, fresh, sum_into));
    return self ? PyCFunction_NewEx(&produce_method, self.get(), nullptr) : nullptr;
  }
  return PyErr_Format(PyExc_KeyError, "%s", name);
}

PyObject* all_plain(PyObject*, PyObject* values) {
  const Py_ssize_t count = PyTuple_Size(values);
  PlainTensors tensors;
  bool plain = count >= 0 && unwatched();
  for (Py_ssize_t i = 0; plain && i < count; ++i) {
    PyObject* item = PyTuple_GetItem(values, i);
    DLTensor view{};
    plain = item == Py_None || PyFloat_CheckExact(item) || PyLong_CheckExact(item) || tensors.add(item, view);
  }
  plain = plain && tensors.pass();
  PyErr_Clear();
  return PyBool_FromLong(plain);  // Py_RETURN_TRUE from a newer Python's headers would not count the reference.
}

PyMethodDef methods[] = {
    {"enable", enable, METH_VARARGS, "enable(...): whether calls may now be taken."},
    {"shortcut", shortcut, METH_VARARGS,
     "shortcut(name, otherwise, plain_fresh, plain_sum_into): that producer's `produce`."},
    {"all_plain", all_plain, METH_O, "all_plain(values): whether a call on this tuple needs only a backend."},
    {"has_hopper_kernel", has_hopper_kernel, METH_NOARGS, "Whether this build has that kernel for the current GPU."},
#ifdef CUDA_KERNEL
    {"load_product", load_product, METH_O, "load_product(product): its bytes, and how many blocks the GPU holds."},
    {"multiply", multiply, METH_VARARGS, "multiply(bytes, blocks, *addresses, stream): launch a loaded product."},
#endif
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
