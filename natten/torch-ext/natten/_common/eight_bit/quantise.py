# Generated from common/eight_bit/quantise.py by `scripts/run sync`. Edit that file, not this one.
"""Making the codes of `formats`. A kernel's geometry loads the tokens, and these functions round and store them."""

import triton
import triton.language as tl

from ..device.numerics import INTERPRETED, LOG2E, dot
from . import formats
from .codes import MIN_SCALE, TILE, Basis, Scales, Targets

INF = tl.constexpr(float("inf"))
MAX_INT8 = tl.constexpr(formats.MAX_INT8)
MAX_E4M3 = tl.constexpr(formats.MAX_E4M3)
ROTATION_PARTS = tl.constexpr(formats.ROTATION_PARTS)
SAMPLES = tl.constexpr(formats.SAMPLES)
MAX_SAMPLE_OVER_QUARTILE = tl.constexpr(formats.MAX_SAMPLE_OVER_QUARTILE)
MAX_CENTRE_OVER_KEY = tl.constexpr(formats.MAX_CENTRE_OVER_KEY)
MAX_KEY_OVER_MEAN = tl.constexpr(formats.MAX_KEY_OVER_MEAN)
MAX_KEY_OVER_LEAST = tl.constexpr(formats.MAX_KEY_OVER_LEAST)
MAX_VALUE_OVER_LEAST = tl.constexpr(formats.MAX_VALUE_OVER_LEAST)
# From here on, fp32 values are 1 apart. So adding it rounds to an integer, which is then in the sum's low bits.
ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def sample_positions(start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Return the keys that the centre of those from `start` to before `stop` is made from."""
    return start + (2 * tl.arange(0, SAMPLES).to(tl.int64) + 1) * (stop - start) // (2 * SAMPLES)


@triton.jit
def larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def size_of(rows: tl.tensor) -> tl.tensor:
    """Return each fp32 row's largest magnitude, or NaN if it has one."""
    if INTERPRETED:  # It would take minutes over a reduction of our own.
        return tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    else:
        return tl.reduce(tl.abs(rows), 1, larger_or_nan)


@triton.jit
def size_in_16_bits(rows: tl.tensor) -> tl.tensor:
    """Return the same for 16-bit rows, which then need not stay in the registers as fp32."""
    bits = tl.max(rows.to(tl.int16, bitcast=True) & 0x7FFF, 1)
    return bits.to(tl.int16).to(rows.dtype, bitcast=True).to(tl.float32)


@triton.jit
def store_centre(samples: tl.tensor, number: tl.tensor, basis: Basis) -> None:
    """Find a centre, and store it under this number. A sample of zeros counts as absent."""
    DIM: tl.constexpr = samples.shape[1]
    samples = samples.to(tl.float32)
    size = size_of(samples)
    usable = (size > 0) & (size < INF)
    rank = tl.sum((usable[None, :] & (size[None, :] <= size[:, None])).to(tl.int32), 1)
    reaches_quartile = usable & (4 * rank >= tl.sum(usable.to(tl.int32), 0))
    quartile = tl.min(tl.where(reaches_quartile, size, INF), 0)
    kept = usable & (size <= MAX_SAMPLE_OVER_QUARTILE * quartile)
    share = 1 / tl.maximum(tl.sum(kept.to(tl.float32), 0), 1.0)
    centre = tl.sum(tl.where(kept[:, None], samples * share, 0.0), 0)
    tl.store(basis.centres + number.to(tl.int64) * DIM + tl.arange(0, DIM), centre)


@triton.jit
def load_centre(number: tl.tensor, basis: Basis, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(basis.centres + number.to(tl.int64) * DIM + tl.arange(0, DIM))


@triton.jit
def store_rotation(part: tl.tensor, basis: Basis, DIM: tl.constexpr) -> None:
    """Write one part of the rows of a Hadamard matrix, and clear the counter.

    The matrix is divided by its size, so that no sum can overflow.
    """
    channel = part * (DIM // ROTATION_PARTS) + tl.arange(0, DIM // ROTATION_PARTS)[:, None]
    column = tl.arange(0, DIM)[None, :]
    # The second term flips some channels' signs, so that a constant row is spread like any other.
    bits = channel & (column ^ channel >> 1)
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    tl.store(basis.rotation + channel * DIM + column, tl.where(bits & 1 != 0, -1.0 / DIM, 1.0 / DIM).to(tl.bfloat16))
    tl.store(basis.counter, 0, part == 0)


@triton.jit
def load_rotation(basis: Basis, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(basis.rotation + tl.arange(0, DIM)[:, None] * DIM + tl.arange(0, DIM))


@triton.jit
def rotated(rows: tl.tensor, rotation: tl.tensor) -> tl.tensor:
    return dot(rows if rows.dtype == tl.bfloat16 else rows.to(tl.float32), rotation, None, None)


@triton.jit
def to_int8(rows: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return the codes of rotated rows. Their channels come in the order that gives each thread 16 in a row."""
    codes = (rows * (1 / step)[:, None] + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    return codes.reshape(rows.shape[0], rows.shape[1] // 64, 8, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows.shape)


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # The interpreter's conversion rounds wrongly, so it gets numbers that need no rounding.
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        rounder = tl.maximum(power, 2.0**-6) * (ROUNDER / 8)
        x = (x + rounder) - rounder
    return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def transposed(values: tl.tensor) -> tl.tensor:
    """Return `[dim, TILE]`, with each 16 keys in the order in which the threads hold their weights.

    A thread has two pairs of every 16 scores, and an 8-bit product takes four neighbours from it.
    """
    DIM: tl.constexpr = values.shape[1]
    return values.reshape(TILE // 16, 2, 4, 2, DIM).permute(4, 0, 2, 1, 3).reshape(DIM, TILE)


@triton.jit
def offsets_of(tile: tl.tensor) -> tl.tensor:
    """Return the offsets of a contiguous tile's elements."""
    return tl.arange(0, tile.shape[0])[:, None] * tile.shape[1] + tl.arange(0, tile.shape[1])


@triton.jit
def store_queries(
    q: tl.tensor,
    centre: tl.tensor,
    rotation: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    targets: Targets,
) -> None:
    """Round a tile of queries, and store them from `row` on. `centre` is the number of their keys' centre."""
    DIM: tl.constexpr = q.shape[1]
    basis, codes, scales = targets
    rows = row + tl.arange(0, q.shape[0])
    shift = tl.sum(q.to(tl.float32) * load_centre(centre, basis, DIM), 1) * (scale * LOG2E)
    tl.store(scales.shifts + rows, shift, live)
    spread = rotated(q, rotation)
    size = size_of(spread)
    step = step_for(size, MAX_INT8)
    # The codes take the scale's sign, since the largest product must be the largest score.
    tl.store(codes.q + row * DIM + offsets_of(q), to_int8(spread, tl.where(scale < 0, -step, step)), live[:, None])
    tl.store(scales.of_queries + rows, nan_unless_finite(step * (tl.abs(scale) * (DIM * LOG2E)), size), live)


@triton.jit
def step_for(size: tl.tensor, MAX_CODE: tl.constexpr) -> tl.tensor:
    return tl.maximum(size * (1 / MAX_CODE), MIN_SCALE)


@triton.jit
def nan_unless_finite(x: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(size < INF, x, float("nan"))


@triton.jit
def combine(
    largest: tl.tensor,
    least: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    other_largest: tl.tensor,
    other_least: tl.tensor,
    other_total: tl.tensor,
    other_count: tl.tensor,
) -> tl.tuple:
    return tl.maximum(largest, other_largest), tl.minimum(least, other_least), total + other_total, count + other_count


@triton.jit
def survey(size: tl.tensor) -> tl.tuple:
    """Return the largest, the least and the mean of the sizes above 0. NaN counts as infinite."""
    size = tl.where(size < INF, size, INF)
    counts = size > 0
    largest, least, total, count = tl.reduce(
        (size, tl.where(counts, size, INF), size, counts.to(tl.float32)), 0, combine
    )
    return largest, least, total / tl.maximum(count, 1.0)


@triton.jit
def store_scales(
    step: tl.tensor, irregular: tl.tensor, own: tl.tensor, tile: tl.tensor, OF_VALUES: tl.constexpr, scales: Scales
) -> None:
    """Store a tile's shared scale, and its tokens' `own`."""
    place = 2 * tile.to(tl.int64) + OF_VALUES
    tl.store(scales.of_tiles + place, tl.where(irregular, -1.0, step))
    tl.store(scales.of_keys + place * TILE + tl.arange(0, TILE), own)


@triton.jit
def store_keys(
    k: tl.tensor,
    centre: tl.tensor,
    rotation: tl.tensor,
    present: tl.tensor,
    hidden: tl.tensor,
    tile: tl.tensor,
    targets: Targets,
) -> None:
    """Round a tile's keys, and store them as number `tile`. Those that are not `present` must be zeros.

    Attention itself hides the ones that are `hidden`, which may be None. It leaves all others to the geometry's mask.
    """
    basis, codes, scales = targets
    mean_key = load_centre(centre, basis, k.shape[1])
    apart = present & (MAX_CENTRE_OVER_KEY * size_in_16_bits(k) < tl.max(tl.abs(mean_key), 0))
    keys = rotated(
        tl.fma(tl.where(present & ~apart, -1.0, 0.0)[:, None], mean_key[None, :], k.to(tl.float32)), rotation
    )
    size = size_of(keys)
    largest, least, mean = survey(tl.where(apart if hidden is None else apart | hidden, INF, size))
    irregular = (largest == INF) | (largest > tl.minimum(MAX_KEY_OVER_MEAN * mean, MAX_KEY_OVER_LEAST * least))
    step = step_for(tl.where(irregular, size, largest), MAX_INT8)
    tl.store(codes.k + tile.to(tl.int64) * k.numel + offsets_of(k), to_int8(keys, step))
    own = nan_unless_finite(tl.where(apart, -step, step), size)
    if hidden is not None:
        own = tl.where(hidden, 0.0, own)
    store_scales(step_for(largest, MAX_INT8), irregular, own, tile, 0, scales)


@triton.jit
def store_values(v: tl.tensor, tile: tl.tensor, targets: Targets) -> None:
    """Round a tile's values, and store them as number `tile`. One that is not finite gets zeros, and a scale of NaN."""
    _, codes, scales = targets
    values = v.to(tl.float32)
    size = size_of(values)
    largest, least, _mean = survey(size)
    irregular = (largest == INF) | (largest > MAX_VALUE_OVER_LEAST * least)
    step = step_for(tl.where(irregular, size, largest), MAX_E4M3)
    tile_codes = transposed(to_e4m3(tl.where((size < INF)[:, None], values * (1 / step)[:, None], 0.0)))
    tl.store(codes.v + tile.to(tl.int64) * v.numel + offsets_of(tile_codes), tile_codes)
    store_scales(step_for(largest, MAX_E4M3), irregular, nan_unless_finite(step, size), tile, 1, scales)
