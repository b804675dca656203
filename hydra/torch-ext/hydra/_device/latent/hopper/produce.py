"""The producer, which gathers tiles for the narrow and the wide kernel.

An absent key becomes a row of zeros. Rows in an FP8 format pass through the registers, where they are widened.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...._common.device.ptx import prefetch
from ...._common.hopper.rings import Ring, claim, publish
from ...hopper.gather import publish_on_arrival
from ..keys import Places, locate, look_up
from ..records import Call
from ..schedule import Piece, jobs_of, piece_at, query_rows, rows_of
from .copies import beside, copy_columns, gathering, load_scales, scale_of, spread
from .tiles import CHUNK, HALVES, Tiles, slot_at

# The bytes in a line of the L2.
LINE = gl.constexpr(128)


@gluon.jit
def send_columns(ring: Ring, turn: gl.tensor, rows: gl.tensor, wanted: gl.tensor, FIRST: gl.constexpr) -> None:
    copy_columns(claim(ring, turn), rows, wanted, FIRST)
    publish_on_arrival(ring, turn)


@gluon.jit
def send_queries(call: Call, piece: Piece, tiles: Tiles, taken: gl.tensor, V: gl.constexpr) -> None:
    offset = gl.arange(0, V.block_m, gl.SliceLayout(1, gathering(8, 8, gl.num_warps())))
    rows = rows_of(call, piece, offset, V)
    latent, rope = query_rows(call, rows, V)
    if V.rope_slots:
        send_columns(tiles.q_rope, taken, rope, rows.live, 0)
    claim(tiles.q_halves, taken)
    for HALF in gl.static_range(HALVES):
        copy_columns(tiles.q_halves.slots.index(HALF), latent, rows.live, HALF * V.row.value_dim // HALVES)
    publish_on_arrival(tiles.q_halves, taken)


@gluon.jit
def send_positions(tiles: Tiles, turn: gl.tensor, places: Places) -> None:
    slot_at(tiles.positions, turn).store(places.position)
    publish(tiles.positions, turn)


@gluon.jit
def send_copied(tiles: Tiles, turn: gl.tensor, places: Places, V: gl.constexpr) -> None:
    if V.rope_slots:
        send_columns(tiles.rope, turn, places.rope, places.present, 0)
    send_columns(tiles.halves, turn * HALVES, places.latent, places.present, 0)
    send_positions(tiles, turn, places)
    send_columns(tiles.halves, turn * HALVES + 1, places.latent, places.present, V.row.value_dim // HALVES)


@gluon.jit
def load_chunks(places: Places, V: gl.constexpr) -> gl.tuple:
    """Start loading each chunk of the values. It is codes, unless it is the rotary part."""
    chunks: gl.tuple = ()
    for FIRST in gl.static_range(0, V.row.value_dim, CHUNK):
        if FIRST < V.row.latent:
            pointers = spread(places.latent.to(gl.pointer_type(gl.uint32)), FIRST // 4, CHUNK // 4, ELEMENTS=4)
            chunks += (gl.load(pointers, beside(places.present, pointers), 0),)
        else:
            halfwords = spread(places.rope, 0, CHUNK, ELEMENTS=8)
            chunks += (gl.load(halfwords, beside(places.present, halfwords), 0.0),)
    return chunks


@gluon.jit
def widened(words: gl.tensor, scale: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Return the values of words that hold four codes each. Only their products with the scale are rounded."""
    pairs = gl.inline_asm_elementwise(
        """{
            .reg .b16 low, high, a, b;
            .reg .b32 both;
            mov.b32 {low, high}, $4;
            cvt.rn.f16x2.e4m3x2 both, low; mov.b32 {a, b}, both; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;
            cvt.rn.f16x2.e4m3x2 both, high; mov.b32 {a, b}, both; cvt.f32.f16 $2, a; cvt.f32.f16 $3, b;
        }""",
        "=f,=f,=f,=f,r",
        [words],
        (gl.float32, gl.float32, gl.float32, gl.float32),
        is_pure=True,
        pack=1,
    )
    numbers = gl.join(gl.join(pairs[0], pairs[2]), gl.join(pairs[1], pairs[3])).reshape([words.shape[0], CHUNK])
    numbers = gl.convert_layout(numbers, gathering(16, 4, gl.num_warps()), assert_trivial=True)
    return (numbers * beside(scale, numbers)).to(DTYPE)


@gluon.jit
def send_widened(tiles: Tiles, turn: gl.tensor, places: Places, V: gl.constexpr) -> None:
    """All loads start before the first wait for a slot."""
    DTYPE: gl.constexpr = tiles.halves.slots.dtype
    WIDTH: gl.constexpr = V.row.value_dim // HALVES
    scales = load_scales(places, V)
    chunks = load_chunks(places, V)
    if V.rope_slots:
        send_columns(tiles.rope, turn, places.rope, places.present, 0)
    for HALF in gl.static_range(HALVES):
        tile = claim(tiles.halves, turn * HALVES + HALF)
        if HALF == 0:
            send_positions(tiles, turn, places)
        for FIRST in gl.static_range(HALF * WIDTH, (HALF + 1) * WIDTH, CHUNK):
            chunk = chunks[FIRST // CHUNK]
            if FIRST < V.row.latent:
                chunk = widened(chunk, scale_of(scales, FIRST // V.row.group, V), DTYPE)
            tile.slice(FIRST % WIDTH, CHUNK, dim=1).store(chunk)
        fence_async_shared()
        publish(tiles.halves, turn * HALVES + HALF)


@gluon.jit
def prefetch_rows(places: Places, V: gl.constexpr) -> None:
    """Start moving a tile of FP8 rows to the L2, since the registers hold only the tile before it.

    Copies of 16-bit rows never wait for their data, so a prefetch would only slow them.
    """
    ACROSS: gl.constexpr = places.latent.type.layout.parent.threads_per_warp[1]
    line = gl.arange(0, ACROSS, gl.SliceLayout(0, gathering(1, ACROSS, gl.num_warps())))[None, :] * LINE
    present = beside(places.present, line)
    gl.static_assert(V.row.latent <= ACROSS * LINE, "a row's threads must cover its codes")
    prefetch(beside(places.latent.to(gl.int64), line) + line, present & (line < V.row.latent))
    # The rotary part may straddle two lines, and the scales may lie apart.
    rope = beside(places.rope.to(gl.int64), line) + gl.minimum(line, 2 * CHUNK - 1)
    prefetch(gl.where(line == (ACROSS - 1) * LINE, beside(places.scales.to(gl.int64), line), rope), present)


@gluon.jit
def produce(call: Call, tiles: Tiles, PRODUCER: gl.constexpr, V: gl.constexpr) -> None:
    """Send this producer's tiles. A piece's queries follow its first tile, since their slot is freed later.

    Several producers take the tiles in turn, so that one widens its codes while another waits for memory.
    """
    STEP: gl.constexpr = V.producers
    LAYOUT: gl.constexpr = gathering(8, 4 if V.row.group else 8, gl.num_warps())
    offset = gl.arange(0, V.block_n, gl.SliceLayout(1, LAYOUT))
    taken = 0
    first_turn = 0
    first, stop, stride = jobs_of(call, V)
    for number in range(first, stop, stride):
        piece = piece_at(call, number, V)
        if piece.steps > 0:
            start = piece.first_tile + (PRODUCER + STEP - first_turn % STEP) % STEP
            entries = look_up(call, piece, start, offset, V)
            next_entries = look_up(call, piece, start + STEP, offset, V)
            for tile in range(start, piece.first_tile + piece.steps, STEP):
                turn = first_turn + tile - piece.first_tile
                later_entries = look_up(call, piece, tile + 2 * STEP, offset, V)
                places = locate(call, piece, tile, offset, entries, V)
                if V.row.group:
                    prefetch_rows(locate(call, piece, tile + STEP, offset, next_entries, V), V)
                    send_widened(tiles, turn, places, V)
                else:
                    send_copied(tiles, turn, places, V)
                if tile == piece.first_tile:
                    send_queries(call, piece, tiles, taken, V)
                entries = next_entries
                next_entries = later_entries
            taken += 1
            first_turn += piece.steps
