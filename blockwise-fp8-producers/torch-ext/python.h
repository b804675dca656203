// What the functions of the library's Python module share.
#pragma once

#include <Python.h>

#include <memory>

namespace fp8 {

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// A launch blocks while the GPU's queue is full, and the CPU backend takes its time.
struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

// product.cpp has these. Only a CUDA build has the last two.
PyObject* has_hopper_kernel(PyObject*, PyObject*);
PyObject* load_product(PyObject*, PyObject* description);
PyObject* multiply(PyObject*, PyObject* arguments);

}  // namespace fp8
