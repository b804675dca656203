# Generated from common/tests/barriers.py by `scripts/run sync`. Edit that file, not this one.
"""Whether a compiled Gluon kernel keeps its barriers' memory to itself.

Triton gives a buffer's shared memory to another once its last use has passed. A barrier stays valid past that point,
and when the GPU switches to another process, it writes the barrier's state back over whatever lies there by then.
"""

import math
import re
import tempfile
from pathlib import Path
from unittest import mock

from triton._C.libtriton import ir, nvidia
from triton.compiler import make_backend

VALUE = r"%[\w.#-]+"
ALLOCATION = re.compile(rf"({VALUE}) = ttg\.local_alloc .*-> !ttg\.memdesc<((?:\d+x)+)[a-zA-Z]+(\d+)")
OFFSET = re.compile(r"allocation\.offset = (\d+)")
SLOT = re.compile(rf"({VALUE}) = ttg\.memdesc_index ({VALUE})\[({VALUE})\]")


class Allocated(Exception):
    """Stops Triton's pipeline once it has listed the passes that place buffers."""


def with_offsets(compiled):
    """The kernel's IR just before it is lowered to LLVM's, when every buffer has its place."""
    metadata = compiled.metadata
    backend = make_backend(metadata.target)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.ttgir")
        path.write_text(compiled.asm["ttgir"])
        module = ir.parse_mlir_module(str(path), context)
    module.context = context

    def stop(passes, *_):
        raise Allocated(passes)

    try:
        with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop):
            backend.make_llir(module, {}, backend.parse_options({}), metadata.target.arch)
    except Allocated as stopped:
        stopped.args[0].run(module, "allocate")
    return str(module)


def barrier_faults(compiled):
    """How many barriers the kernel has, and a sentence for each buffer of them that other data may overwrite.

    The IR has no sizes for the compiler's own scratch buffers. Those cannot reach a barrier that is invalidated after
    the last of them, because that use keeps its memory taken.
    """
    lines = with_offsets(compiled).splitlines()
    places = {}
    buffers = {}
    slots = {}
    valid = set()
    count = 0
    faults = []
    for number, line in enumerate(lines):
        if offset := OFFSET.search(line):
            size = 1
            if allocation := ALLOCATION.search(line):
                name, shape, bits = allocation.groups()
                size = math.prod(map(int, shape.split("x")[:-1])) * int(bits) // 8
                buffers[name] = number
            places[number] = range(int(offset[1]), int(offset[1]) + size)
        if (slot := SLOT.search(line)) and slot[2] in buffers:
            slots[slot[1]] = buffers[slot[2]], slot[3]
    for number, line in enumerate(lines):
        if use := re.search(rf"ttng\.(init|inval)_barrier ({VALUE})", line):
            barrier = slots.get(use[2]) or (buffers[use[2]], None)
            if use[1] == "init":
                count += 1
                valid.add(barrier)
                own = places[barrier[0]]
                for other, place in places.items():
                    if other != barrier[0] and max(own.start, place.start) < min(own.stop, place.stop):
                        faults.append(f"bytes {own} hold barriers, but also {lines[other].strip()[:120]}")
            elif number > max(places):
                valid.discard(barrier)
    faults += [f"a barrier in bytes {places[buffer]} is not invalidated at the end" for buffer, _ in valid]
    return count, sorted(set(faults))
