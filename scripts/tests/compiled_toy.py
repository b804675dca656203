"""What turns the toy into a compiled kernel. It includes so little of torch that it compiles in a moment."""

SECTIONS = """
[torch]
src = ["torch-ext/binding.cpp"]
stable-abi = "2.11"

[kernel.cpu]
backend = "cpu"
depends = ["torch"]
src = ["csrc/factor.cpp", "csrc/include/factor.h"]
include = ["csrc/include"]
cxx-flags = ["-DTEXT=\\"$(a b)\\""]

[kernel.cuda]
backend = "cuda"
depends = ["torch"]
src = ["csrc/factor.cu"]
cuda-capabilities = ["8.0", "8.9", "9.0a", "12.0+PTX"]
"""
SOURCES = {
    "torch-ext/binding.cpp": """
#include "registration.h"
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#define QUOTED(x) #x
#define NAME(x) QUOTED(x)
static_assert(TORCH_TARGET_VERSION == 0x020b000000000000 && Py_LIMITED_API == 0x03090000);
int factor();
static void boxed(uint64_t* stack, uint64_t, uint64_t) { stack[0] *= factor(); }
static const int registered = [] {
  TorchLibraryHandle library;
  aoti_torch_library_init_def(NAME(TORCH_EXTENSION_NAME), "", 0, &library);
  aoti_torch_library_def(library, "times(int x) -> int");
  return aoti_torch_library_impl(library, "times", boxed);
}();
REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
""",
    "csrc/factor.cpp": '#include "factor.h"\nint factor() { return FACTOR * CPU_KERNEL * (sizeof TEXT == 7); }\n',
    "csrc/include/factor.h": "#define FACTOR 2\n",
    "csrc/factor.cu": "__global__ void nothing() {}\nint factor() { return 5 * CUDA_KERNEL * USE_CUDA; }\n",
    "torch-ext/toy_op/__init__.py": 'from ._ops import ops\n__all__ = ["times"]\ntimes = ops.times\n',
}
