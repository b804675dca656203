// The Hopper kernel's functions in the Python module. They trust their one caller, which is _gpu/hopper/launch.py.
#include "../csrc/product.h"

#include <cstring>
#include <stdexcept>

#include "python.h"

namespace fp8 {

#ifdef CUDA_KERNEL
using namespace hopper;

namespace {

// Reads a Python record's fields by their names. A missing one leaves Python's error set.
class Record {
 public:
  explicit Record(PyObject* object) : object_(object) {}

  template <typename Field>
  void read(const char* name, Field& field) const {
    const Owned value(PyErr_Occurred() ? nullptr : PyObject_GetAttrString(object_, name));
    if (value) fill(field, value.get());
  }

 private:
  template <typename Number>
  static void fill(Number& number, PyObject* value) {
    number = static_cast<Number>(PyLong_AsLongLong(value));
  }

  static void fill(Operand& operand, PyObject* value) {
    const Record record(value);
    record.read("expert_stride", operand.expert_stride);
    record.read("row_stride", operand.row_stride);
    record.read("column_stride", operand.column_stride);
    record.read("type", operand.type);
  }

  static void fill(Tiling& tiling, PyObject* value) {
    const Record record(value);
    record.read("tile_rows", tiling.tile_rows);
    record.read("parts", tiling.parts);
    record.read("splits", tiling.splits);
    record.read("paired", tiling.paired);
    record.read("stages", tiling.stages);
    record.read("staged", tiling.staged);
    record.read("band", tiling.band);
    record.read("prefetched_groups", tiling.prefetched_groups);
    record.read("signals_early", tiling.signals_early);
    record.read("evicts_weight", tiling.evicts_weight);
  }

  PyObject* object_;
};

template <typename Function>
PyObject* raising_errors(Function function) {
  try {
    return function();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

}  // namespace

PyObject* has_hopper_kernel(PyObject*, PyObject*) {
  return raising_errors([] { return PyBool_FromLong(has_kernel()); });
}

PyObject* load_product(PyObject*, PyObject* description) {
  const Record record(description);
  Product p{};
  record.read("codes", p.codes);
  record.read("scales", p.scales);
  record.read("weight_codes", p.weight_codes);
  record.read("weight_scales", p.weight_scales);
  record.read("vector", p.vector);
  record.read("out", p.out);
  record.read("grouping", p.grouping);
  record.read("experts", p.experts);
  record.read("rows", p.rows);
  record.read("columns", p.columns);
  record.read("groups", p.groups);
  record.read("tiling", p.tiling);
  if (PyErr_Occurred()) return nullptr;
  return raising_errors([&] {
    const int resident = load_kernel(p);
    return Py_BuildValue("Ni", PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&p), sizeof(p)), resident);
  });
}

PyObject* multiply(PyObject*, PyObject* arguments) {
  PyObject* packed;
  int blocks;
  unsigned long long addresses[6];
  unsigned long long stream;
  if (!PyArg_ParseTuple(arguments, "SiKKKKKKK", &packed, &blocks, &addresses[0], &addresses[1], &addresses[2],
                        &addresses[3], &addresses[4], &addresses[5], &stream)) {
    return nullptr;
  }
  Product p;
  std::memcpy(&p, PyBytes_AsString(packed), sizeof(p));
  const unsigned long long* address = addresses;
  for (Operand* operand : {&p.codes, &p.scales, &p.weight_codes, &p.weight_scales, &p.vector, &p.out}) {
    operand->data = reinterpret_cast<char*>(*address++);
  }
  return raising_errors([&] {
    {
      const WithoutGil unlocked;
      run(p, blocks, reinterpret_cast<void*>(stream));
    }
    return Py_BuildValue("");
  });
}
#else
PyObject* has_hopper_kernel(PyObject*, PyObject*) { return PyBool_FromLong(false); }
#endif

}  // namespace fp8
