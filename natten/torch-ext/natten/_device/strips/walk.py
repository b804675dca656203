"""How a block walks down its strip, and the shared memory that rolls along with it.

A *patch* is 2 lines of 8 tokens, the 16 rows of a warp's matrix product. At each step, every warp owns one patch of
rows, and the warps lie side by side. A *band* is 2 lines of columns, as wide as the strip and its halo, and is stored
as patches too. A step needs `V.bands` consecutive bands, of which only one is new, so the bands wait in a ring. A warp
reads `V.patches` patches of each: 128 columns for a window of 7x7, where a box of 64 rows would meet 224.

Rows, columns and positions are those of `_device.geometry`. A tile's dims are `[warp, token, dim]`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..._common.hopper.rings import barrier
from ..geometry import divide
from ..memory import Strided

LINES = gl.constexpr(2)
WIDTH = gl.constexpr(8)
PATCH = gl.constexpr(16)

# Later releases of Triton renamed this.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Layout(NamedTuple):
    """How a launch's blocks divide the grid. The tuples have an entry for each axis."""

    heads: gl.tensor
    tokens: gl.tuple
    dilations: gl.tuple
    strips: gl.tensor  # So many lie side by side in a dilation group.
    stretches: gl.tensor  # So many blocks share a strip.
    steps: gl.tensor  # A stretch has so many.
    lead: gl.tensor  # A band starts so many positions to the left of its strip.


class Walk(NamedTuple):
    """One block's stretch of one strip."""

    batch: gl.tensor
    head: gl.tensor
    groups: gl.tuple  # Its dilation group along each axis, which is also that group's first token.
    dilations: gl.tuple
    lengths: gl.tuple  # The positions in that group.
    left: gl.tensor  # The strip's first position along a line.
    band_left: gl.tensor
    first: gl.tensor  # It takes the steps from `first` to `stop`. Step `s` owns lines `2 * s` and `2 * s + 1`.
    stop: gl.tensor


class Plane(NamedTuple):
    """The walk's head, batch row and dilation group of a tensor."""

    base: gl.tensor
    line_step: gl.tensor
    token_step: gl.tensor


@gluon.constexpr_function
def product_layout(warps: int) -> gl.NVMMADistributedLayout:
    """Return the layout in which each warp has a matrix product of its own."""
    return gl.NVMMADistributedLayout(version=[2, 0], warps_per_cta=[warps, 1, 1], instr_shape=[1, 16, 8])


@gluon.constexpr_function
def factor_layout(side: int, warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(side, product_layout(warps), 2)


@gluon.constexpr_function
def swizzled(dim: int) -> gl.SwizzledSharedLayout:
    """Return a layout for tokens of `dim` 16-bit numbers, in which any 8 tokens in a row lie in different banks."""
    return gl.SwizzledSharedLayout(vec=8, per_phase=64 // dim, max_phase=dim // 8, order=[1, 0])


@gluon.constexpr_function
def copy_layout(dim: int, warps: int) -> gl.BlockedLayout:
    """Return a layout for `[token, dim]`, in which each thread has 16 bytes."""
    return gl.BlockedLayout([1, 8], [256 // dim, dim // 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def store_layout(dim: int, warps: int) -> gl.DistributedLinearLayout:
    """Return a layout that is one shuffle away from a product's, and in which four threads write a whole sector."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 0, 1], [0, 0, 2], [0, 8, 0]] + [[0, 0, wide] for wide in (16, 32) if wide < dim],
        lane_bases=[[0, 0, 8], [0, 0, 4], [0, 1, 0], [0, 2, 0], [0, 4, 0]],
        warp_bases=[[1 << bit, 0, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[warps, 16, dim],
    )


@gluon.constexpr_function
def is_inner(band: int, window: int) -> bool:
    """Return whether both lines of a step's band number `band` meet both lines of its rows."""
    return band > 0 and 2 * (band + 1) <= window


@gluon.jit
def find_walk(layout: Layout, V: gl.constexpr) -> Walk:
    """Return this block's work. Neighbouring blocks take different heads, so they read memory in order."""
    gl.static_assert(V.dim == 32 or V.dim == 64, "the layouts are written for these dims")
    # The keys' kernel starts where the queries' has ended, with tokens that are still in the L2.
    index = gl.num_programs(0) - 1 - gl.program_id(0) if V.transposed else gl.program_id(0)
    index, head = divide(index, layout.heads)
    groups = 0, 0
    dilations = 1, 1
    lengths = layout.tokens
    if V.dilated:
        dilations = layout.dilations
        index, across = divide(index, dilations[1])
        index, down = divide(index, dilations[0])
        groups = down, across
        lines, _ = divide(lengths[0] - down + dilations[0] - 1, dilations[0])
        width, _ = divide(lengths[1] - across + dilations[1] - 1, dilations[1])
        lengths = lines, width
    index, strip = divide(index, layout.strips)
    batch, stretch = divide(index, layout.stretches)
    left = strip * V.warps * WIDTH
    first = stretch * layout.steps
    return Walk(
        batch=batch,
        head=head,
        groups=groups,
        dilations=dilations,
        lengths=lengths,
        left=left,
        band_left=left - layout.lead,
        first=first,
        stop=gl.minimum(first + layout.steps, (lengths[0] + 1) >> 1),
    )


@gluon.jit
def plane_of(tensor: Strided, walk: Walk, head: gl.tensor) -> Plane:
    batch_stride, line_stride, token_stride, head_stride, _ = tensor.strides
    offset = walk.batch * batch_stride + head * head_stride
    offset += walk.groups[0] * line_stride + walk.groups[1] * token_stride
    return Plane(
        base=tensor.pointer + offset,
        line_step=(line_stride * walk.dilations[0]).to(gl.int32),
        token_step=(token_stride * walk.dilations[1]).to(gl.int32),
    )


@gluon.jit
def patch_tokens(AXIS: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Return the line and the place in it of each row (`AXIS` 1) or column (2) of a product, within its patch."""
    PRODUCT: gl.constexpr = product_layout(V.warps)
    token = gl.arange(0, PATCH, gl.SliceLayout(0, gl.SliceLayout(3 - AXIS, PRODUCT)))
    token = token[None, :].expand_dims(3 - AXIS)
    return token >> 3, token & 7


@gluon.jit
def own_tokens(walk: Walk, step: gl.tensor, LAYOUT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Return the `positions_of` a step's rows, as `[warp, token]`."""
    warp = gl.arange(0, V.warps, gl.SliceLayout(1, LAYOUT))[:, None]
    token = gl.arange(0, PATCH, gl.SliceLayout(0, LAYOUT))[None, :]
    return positions_of(walk, step, warp, token)


@gluon.jit
def positions_of(walk: Walk, step: gl.tensor, warp: gl.tensor, token: gl.tensor) -> gl.tuple:
    """Return both positions of a token of a warp's patch of rows, and whether it is this walk's."""
    line = step * LINES + (token >> 3)
    place = walk.left + warp * WIDTH + (token & 7)
    return line, place, (line < walk.lengths[0]) & (place < walk.lengths[1]) & (step < walk.stop)


@gluon.jit
def own_scalars(plane: Plane, walk: Walk, step: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Return the addresses of a step's rows, laid out like the rows of a product, and whether they exist."""
    line, place, inside = own_tokens(walk, step, gl.SliceLayout(2, product_layout(V.warps)), V)
    return plane.base + (line * plane.line_step + place * plane.token_step), inside


@gluon.jit
def store_records(plane: Plane, fields: gl.tuple, walk: Walk, step: gl.tensor, V: gl.constexpr) -> None:
    """Store up to four floats for each row. The four threads that share a row each write one."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 8, 4], [V.warps, 1, 1], [2, 1, 0])
    ROWS: gl.constexpr = gl.SliceLayout(2, LAYOUT)
    field = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    record = 0.0
    for INDEX in gl.static_range(len(fields)):
        values = gl.convert_layout(fields[INDEX], ROWS, assert_trivial=True)[:, :, None]
        record = gl.where(field == INDEX, values, record)
    line, place, inside = own_tokens(walk, step, ROWS, V)
    addresses = plane.base + (line * plane.line_step + place * plane.token_step)[:, :, None] + field
    gl.store(addresses, record, inside[:, :, None] & (field < len(fields)))


@gluon.jit
def store_own(plane: Plane, tile: gl.tensor, walk: Walk, step: gl.tensor, V: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = store_layout(V.dim, V.warps)
    line, place, inside = own_tokens(walk, step, gl.SliceLayout(2, LAYOUT), V)
    dim = gl.arange(0, V.dim, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    addresses = plane.base + (line * plane.line_step + place * plane.token_step)[:, :, None] + dim
    gl.store(addresses, gl.convert_layout(tile.to(plane.base.dtype.element_ty), LAYOUT), inside[:, :, None])


@gluon.jit
def allocate_own(DTYPE: gl.constexpr, TENSORS: gl.constexpr, V: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate the slots in which the next step's rows wait, for so many tensors."""
    return gl.allocate_shared_memory(DTYPE, [TENSORS, V.warps * PATCH, V.dim], swizzled(V.dim))


@gluon.jit
def fetch_own(own: gl.shared_memory_descriptor, planes: gl.tuple, walk: Walk, step: gl.tensor, V: gl.constexpr) -> None:
    """Start copying a step's rows of each tensor. Those beyond the grid are zeros."""
    LAYOUT: gl.constexpr = copy_layout(V.dim, V.warps)
    token = gl.arange(0, V.warps * PATCH, gl.SliceLayout(1, LAYOUT))[:, None]
    dim = gl.arange(0, V.dim, gl.SliceLayout(0, LAYOUT))[None, :]
    line, place, inside = positions_of(walk, step, token >> 4, token & 15)
    for INDEX in gl.static_range(len(planes)):
        base, line_step, token_step = planes[INDEX]
        async_load(own.index(INDEX), base + (line * line_step + place * token_step) + dim, inside)


@gluon.jit
def take_own(own: gl.shared_memory_descriptor, V: gl.constexpr) -> gl.tuple:
    """Wait for a step's copies, and return its rows of each tensor as left factors.

    Afterwards their slots, and that of the band which only the step before needed, are free.
    """
    TENSORS: gl.constexpr = own.shape[0]
    async_copy.wait_group(0)
    barrier()
    tiles: gl.tuple = ()
    for INDEX in gl.static_range(TENSORS):
        source = own.index(INDEX).reshape([V.warps, PATCH, V.dim])
        tiles += (source.load(factor_layout(0, V.warps)),)
    barrier()
    return tiles


@gluon.jit
def slot_of(band: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return (gl.cast(band, gl.uint32) % (V.bands + 1)).to(gl.int32)


@gluon.jit
def allocate_ring(DTYPE: gl.constexpr, V: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate the bands. Each entry is a patch of the tensor that has the keys' dim, and then one of the other."""
    PATCHES: gl.constexpr = (V.bands + 1) * V.band_patches
    return gl.allocate_shared_memory(DTYPE, [PATCHES, 2 * PATCH, V.dim], swizzled(V.dim))


@gluon.jit
def source_of(position: gl.tensor, length: gl.tensor, AXIS: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Return the position from which a band gets this one, and whether there is one.

    A window that would cross a border shifts inwards. It loses the positions beyond the border, and gains exactly
    those that are one window further in. So a band of keys holds the latter in place of the former, and then every
    query's window lies at the same distance from it. A band of queries has zeros beyond the borders.
    """
    WINDOW: gl.constexpr = V.windows[AXIS]
    if V.transposed:
        return position, position.to(gl.uint32) < length.to(gl.uint32)
    else:
        shift = gl.where(position < 0, WINDOW, gl.where(position < length, 0, -WINDOW))
        return position + shift, position < length + (WINDOW - 1) // 2


@gluon.jit
def band_tokens(
    walk: Walk, band: gl.tensor, patch: gl.tensor, token: gl.tensor, wanted: gl.tensor, V: gl.constexpr
) -> gl.tuple:
    """Return both positions from which a band's tokens come, and whether they exist."""
    line, has_line = source_of(band * LINES - V.top + (token >> 3 & 1), walk.lengths[0], 0, V)
    place, has_place = source_of(walk.band_left + patch * WIDTH + (token & 7), walk.lengths[1], 1, V)
    return line, place, has_line & has_place & wanted


@gluon.jit
def fetch_band(
    ring: gl.shared_memory_descriptor,
    slot: gl.tensor,
    planes: gl.tuple,
    walk: Walk,
    band: gl.tensor,
    wanted: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Start copying a band of two tensors into a slot. Band `b` starts `V.top` lines above the rows of step `b`."""
    LAYOUT: gl.constexpr = copy_layout(V.dim, V.warps)
    token = gl.arange(0, 2 * PATCH, gl.SliceLayout(1, LAYOUT))[:, None]
    dim = gl.arange(0, V.dim, gl.SliceLayout(0, LAYOUT))[None, :]
    first, second = planes
    base = gl.where(token < PATCH, first.base, second.base)
    line_step = gl.where(token < PATCH, first.line_step, second.line_step)
    token_step = gl.where(token < PATCH, first.token_step, second.token_step)
    for INDEX in gl.static_range(V.band_patches):
        line, place, inside = band_tokens(walk, band, INDEX, token, wanted, V)
        if not V.transposed and INDEX == V.band_patches - 1:  # No window reaches the rest of the last patch.
            inside &= INDEX * WIDTH + (token & 7) < V.warps * WIDTH + V.windows[1] - 1
        addresses = base + (line * line_step + place * token_step) + dim
        # Triton 3.9 loses track of the alignment where the two tensors' addresses are merged.
        addresses = gl.max_contiguous(gl.multiple_of(addresses, [1, 16]), [1, 8])
        async_load(ring.index(slot * V.band_patches + INDEX), addresses, inside)


@gluon.jit
def own_warp() -> gl.tensor:
    """Return the warp's number. Gluon takes a scalar to be the same in all warps, so no barrier may depend on it."""
    thread = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r,r", [gl.to_tensor(0)], gl.int32, is_pure=True, pack=1)
    return thread >> 5


@gluon.jit
def right_factor(
    ring: gl.shared_memory_descriptor,
    slot: gl.tensor,
    INDEX: gl.constexpr,
    TENSOR: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    """Return each warp's patch number `INDEX` of one of a band's tensors, as `[warp, token, dim]` or transposed.

    The warps' patches overlap, which no view of shared memory can express. So each warp loads a matrix from its own
    address, and broadcasting that over the warps, which moves nothing, leaves each with what it has loaded.
    """
    patch = ring.index(slot * V.band_patches + own_warp() + INDEX).slice(TENSOR * PATCH, PATCH)
    if TRANSPOSED:
        matrix = patch.permute((1, 0)).load(gl.SliceLayout(0, factor_layout(1, V.warps)))
    else:
        matrix = patch.load(gl.SliceLayout(0, factor_layout(1, V.warps)))
    return matrix[None, :, :].broadcast_to([V.warps, matrix.shape[0], matrix.shape[1]])
