"""Short cuts for Triton's interpreter, which change none of its results."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np


@cache
def speed_up_interpreter():
    """It spends most of its time patching `triton.language` for each nested call, and on unused overflow checks."""
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    remember_types()
    shorten_arithmetic()


def remember_types():
    """The interpreter also works out the same few types again for every operation."""
    from triton.language import core
    from triton.runtime import interpreter

    numpy_type, tuple_type, block_init = (
        interpreter._get_np_dtype,
        core._type_for_tuple_values,
        core.block_type.__init__,
    )
    numpy_types, shape_types, blocks = {}, {}, {}

    def get_numpy_type(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    def get_tuple_type(values, fields=None):
        key = tuple([value.value if type(value) is core.constexpr else value for value in values])
        if fields is not None or not all(type(size) is int for size in key):
            return tuple_type(values, fields)
        if key not in shape_types:
            shape_types[key] = tuple_type(values)
        return shape_types[key]

    def init_block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            block_init(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    interpreter._get_np_dtype, core._type_for_tuple_values = get_numpy_type, get_tuple_type
    core.block_type.__init__ = init_block


def shorten_arithmetic():
    """It casts and broadcasts operands one by one. For the plainest types, NumPy does the same in one step."""
    from triton.language import core
    from triton.language.semantic import TritonSemantic
    from triton.runtime.interpreter import TensorHandle

    integers, blanks = {"int32": np.int32, "int64": np.int64}, {}

    def operands(a, b, floats):
        """Their data and their common type, or None if the rules of promotion are not plain."""
        if type(a) is not core.tensor:
            return None
        name = a.dtype.name
        if type(b) is core.tensor:
            if name in integers and b.dtype.name in integers:
                return a.handle.data, b.handle.data, a.dtype if name == "int64" else b.dtype
            if floats and name == b.dtype.name == "fp32":
                return a.handle.data, b.handle.data, a.dtype
        elif type(b) is int and name in integers and abs(b) < 2**31:
            return a.handle.data, integers[name](b), a.dtype
        return None

    def result(data, dtype, a, b):
        block = a.type.is_block() or (type(b) is core.tensor and b.type.is_block())
        key = dtype.name, block and data.shape
        if key not in blanks:
            blanks[key] = vars(core.tensor(None, core.block_type(dtype, list(data.shape)) if block else dtype))
        tensor = object.__new__(core.tensor)
        vars(tensor).update(blanks[key], handle=TensorHandle(data, dtype))
        return tensor

    def shorten(name, function, floats=True, compares=False):
        original = getattr(TritonSemantic, name)

        def method(self, a, b, *rest, **named):
            if name == "add" and type(a) is type(b) is core.tensor and a.dtype.is_ptr() and b.dtype.name in integers:
                step = max(a.dtype.element_ty.primitive_bitwidth // 8, 1)
                return result(a.handle.data + b.handle.data.astype(np.uint64) * np.uint64(step), a.dtype, a, b)
            if plain := operands(a, b, floats):
                return result(function(plain[0], plain[1]), core.int1 if compares else plain[2], a, b)
            return original(self, a, b, *rest, **named)

        setattr(TritonSemantic, name, method)

    for name, function in {"add": np.add, "sub": np.subtract, "mul": np.multiply}.items():
        shorten(name, function)
    shorten("mod", np.fmod, floats=False)
    shorten("floordiv", lambda a, b: (a - np.fmod(a, b)) // b, floats=False)
    comparisons = {"less_than": np.less, "less_equal": np.less_equal, "equal": np.equal}
    for name, function in (comparisons | {"greater_than": np.greater, "greater_equal": np.greater_equal}).items():
        shorten(name, function, compares=True)
