# Generated from common/tests/quick_interpreter.py by `scripts/run sync`. Edit that file, not this one.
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
    shorten_shaping()


def remember_types():
    """The interpreter also works out the same few types again for every operation."""
    from triton.language import core
    from triton.runtime import interpreter

    numpy_type, tuple_type = interpreter._get_np_dtype, core._type_for_tuple_values
    block_init, tensor_init = core.block_type.__init__, core.tensor.__init__
    numpy_types, shape_types, blocks, tensors = {}, {}, {}, {}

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

    def init_tensor(self, handle, type):
        if type.name not in tensors:
            tensor_init(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    interpreter._get_np_dtype, core._type_for_tuple_values = get_numpy_type, get_tuple_type
    core.block_type.__init__, core.tensor.__init__ = init_block, init_tensor


INTEGERS = {"int32": np.int32, "int64": np.int64}
_blanks = {}


def tensor_of(data, dtype, block):
    key = dtype.name, block and data.shape
    if key not in _blanks:
        from triton.language import core
        from triton.runtime.interpreter import TensorHandle

        blank = core.tensor(None, core.block_type(dtype, list(data.shape)) if block else dtype)
        _blanks[key] = core.tensor, vars(blank), TensorHandle
    kind, blank, handle = _blanks[key]
    tensor = object.__new__(kind)
    vars(tensor).update(blank, handle=handle(data, dtype))
    return tensor


def shorten_arithmetic():
    """It casts and broadcasts operands one by one. For the plainest types, NumPy does the same in one step."""
    from triton.language import core
    from triton.language.semantic import TritonSemantic

    def operands(a, b, others):
        """Their data and their common type, or None if the rules of promotion are not plain."""
        if type(a) is not core.tensor:
            return None
        name = a.dtype.name
        if type(b) is core.tensor:
            if name in INTEGERS and b.dtype.name in INTEGERS:
                return a.handle.data, b.handle.data, a.dtype if name == "int64" else b.dtype
            if name == b.dtype.name in others:
                return a.handle.data, b.handle.data, a.dtype
        elif type(b) is int and name in INTEGERS and abs(b) < 2**31:
            return a.handle.data, INTEGERS[name](b), a.dtype
        return None

    def result(data, dtype, a, b):
        return tensor_of(data, dtype, a.type.is_block() or (type(b) is core.tensor and b.type.is_block()))

    def shorten(name, function, others=(), compares=False):
        original = getattr(TritonSemantic, name)

        def method(self, a, b, *rest, **named):
            if name == "add" and type(a) is type(b) is core.tensor and a.dtype.is_ptr() and b.dtype.name in INTEGERS:
                step = max(a.dtype.element_ty.primitive_bitwidth // 8, 1)
                return result(a.handle.data + b.handle.data.astype(np.uint64) * np.uint64(step), a.dtype, a, b)
            if plain := operands(a, b, others):
                return result(function(plain[0], plain[1]), core.int1 if compares else plain[2], a, b)
            return original(self, a, b, *rest, **named)

        setattr(TritonSemantic, name, method)

    for name, function in {"add": np.add, "sub": np.subtract, "mul": np.multiply}.items():
        shorten(name, function, ["fp32"])
    for name, function in {"and_": np.bitwise_and, "or_": np.bitwise_or}.items():
        shorten(name, function, ["int1"])
    for name, function in {"mod": np.fmod, "minimum": np.minimum, "maximum": np.maximum}.items():
        shorten(name, function)
    shorten("floordiv", lambda a, b: (a - np.fmod(a, b)) // b)
    comparisons = {"less_than": np.less, "less_equal": np.less_equal, "equal": np.equal}
    for name, function in (comparisons | {"greater_than": np.greater, "greater_equal": np.greater_equal}).items():
        shorten(name, function, ["fp32"], compares=True)


def shorten_shaping():
    """The same for broadcasts, and for making and widening integers."""
    from triton.language import core
    from triton.language.semantic import TritonSemantic

    cast, to_tensor = TritonSemantic.cast, TritonSemantic.to_tensor

    def broadcast(self, a, b):
        blocks = a.type.is_block(), b.type.is_block()
        if blocks[0] == blocks[1] and a.handle.data.shape == b.handle.data.shape:
            return a, b
        shape = np.broadcast_shapes(a.handle.data.shape, b.handle.data.shape)
        return tuple(
            x if block and x.handle.data.shape == shape else tensor_of(np.full(shape, x.handle.data), x.dtype, True)
            for x, block in zip((a, b), blocks, strict=True)
        )

    def cast_integer(self, x, dtype, *rest, **named):
        if x.dtype.name in INTEGERS and dtype.name in INTEGERS:
            return tensor_of(x.handle.data.astype(INTEGERS[dtype.name]), dtype, x.type.is_block())
        return cast(self, x, dtype, *rest, **named)

    def integer_to_tensor(self, x, *rest, **named):
        if type(x) is int and abs(x) < 2**31:
            return tensor_of(np.array([x], np.int32), core.int32, False)
        return x if type(x) is core.tensor else to_tensor(self, x, *rest, **named)

    TritonSemantic.broadcast_impl_value = broadcast
    TritonSemantic.cast, TritonSemantic.to_tensor = cast_integer, integer_to_tensor
