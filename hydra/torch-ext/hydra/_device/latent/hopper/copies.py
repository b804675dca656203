"""Reading the rows of a cache, 16 bytes for each thread at a time. That serves pages of any size and lists alike."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...hopper.gather import async_load
from ..keys import Places


@gluon.constexpr_function
def gathering(elements: int, across: int, warps: int) -> gl.BlockedLayout:
    """Return a layout in which `across` neighbouring threads each have so many elements of a row."""
    return gl.BlockedLayout([1, elements], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def spread(rows: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr, ELEMENTS: gl.constexpr) -> gl.tensor:
    """Return pointers to `COUNT` columns of these aligned rows, of which a thread takes `ELEMENTS` at a time."""
    LAYOUT: gl.constexpr = gathering(ELEMENTS, rows.type.layout.parent.threads_per_warp[1], gl.num_warps())
    columns = gl.arange(FIRST, FIRST + COUNT, gl.SliceLayout(0, LAYOUT))
    rows = gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    return gl.multiple_of(rows[:, None] + columns[None, :], [16, 16])


@gluon.jit
def beside(values: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """Return one value for each row as a column, which broadcasts over `tile`."""
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def copy_columns(tile: gl.shared_memory_descriptor, rows: gl.tensor, wanted: gl.tensor, FIRST: gl.constexpr) -> None:
    pointers = spread(rows, FIRST, tile.shape[1], ELEMENTS=8)
    async_load(tile, pointers, beside(wanted, pointers), cache_modifier=".cg")


@gluon.jit
def load_scales(places: Places, V: gl.constexpr) -> gl.tuple:
    """Start loading the rows' scales, as words."""
    COUNT: gl.constexpr = 2 if V.row.bare_width else V.row.latent // V.row.group
    words: gl.tuple = ()
    for INDEX in gl.static_range(COUNT):
        words += (gl.load(places.scales.to(gl.pointer_type(gl.uint32)) + INDEX, places.present, 0),)
    return words


@gluon.jit
def scale_of(words: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    if V.row.bare_width:
        return ((words[GROUP // 4] >> GROUP % 4 * 8 & 0xFF) << 23).to(gl.float32, bitcast=True)
    else:
        return words[GROUP].to(gl.float32, bitcast=True)
