"""`top_keys` against a dense fp64 reference. Most inputs have exact scores, so the lists must be equal."""

import pytest
import torch
from common.busy_gpu import disturbed_runs
from common.loading import forget_calls, internal
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FP8, capture
from top_keys_cases import (
    assert_same_lists,
    check,
    expected_lists,
    integers,
    key_scores,
    pack_pages,
    with_scores,
)

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _family(kernel, request, monkeypatch):
    """`cuda` takes the portable scoring kernel, and `hopper` the other one."""
    if "cuda" in getattr(getattr(request.node, "callspec", None), "params", {}).values():
        monkeypatch.setattr(internal(kernel, "_gpu.top_keys.hopper"), "why_not", lambda *_: "a test says so")


@pytest.fixture
def plan(kernel, monkeypatch):
    """Changes constants of the plan."""

    def change(**constants):
        for name, value in constants.items():
            monkeypatch.setattr(internal(kernel, "_gpu.top_keys.plan"), name, value)
        forget_calls(kernel, monkeypatch.setattr)

    return change


def operands(device, queries, keys, heads=64, dim=128, q_dtype=FP8, k_dtype=FP8):
    """`queries` and `keys` are shapes."""
    q = integers(*queries, heads, dim, dtype=q_dtype, device=device)
    k = integers(*keys, dim, dtype=k_dtype, device=device)
    scales = {"k_scales": torch.randint(1, 4, keys).float().to(device)} if k_dtype == FP8 else {}
    return q, k, integers(*queries, heads, device=device), scales


def tensor(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


@pytest.mark.parametrize(("q_dtype", "k_dtype", "heads"), [(FP8, FP8, 64), (BF16, FP8, 32), (BF16, BF16, 24)])
def test_prefill_of_sequences_that_lie_end_to_end(kernel, device, q_dtype, k_dtype, heads):
    q, k, weights, scales = operands(device, (11,), (1500,), heads, 128, q_dtype, k_dtype)
    starts = tensor([0] * 5 + [200] * 5 + [1490], device)
    ends = tensor([1, 39, 40, 41, 200, 1487, 1488, 1489, 1490, 200, 1500], device)
    check(kernel, q, k, weights, 40, starts=starts, ends=ends, **scales)


@pytest.mark.parametrize(("q_dtype", "queries"), [(FP8, 1), (BF16, 2)])
def test_decoding_on_pages_that_hold_their_scales(kernel, device, q_dtype, queries):
    q, k, weights, scales = operands(device, (3, queries), (30, 64), q_dtype=q_dtype)
    table = torch.stack([torch.randperm(30, device=device)[:20] for _ in q]).int()
    ends = tensor([1279, 0, 70], device)[:, None] + torch.arange(queries, device=device).int()
    lists = kernel.top_keys(q, pack_pages(k, scales["k_scales"]), weights, 100, ends=ends, block_table=table)
    assert_same_lists(lists, expected_lists(q, k, weights, 100, ends=ends, block_table=table, **scales))


@pytest.mark.kernels_ci
def test_garbage_in_ranges_tables_and_unused_keys(kernel, device):
    q, k, weights, _ = operands(device, (4, 2), (40, 12), heads=64, q_dtype=BF16, k_dtype=BF16)
    table = torch.randint(1, 40, (4, 16), device=device)
    table[0, 1:7] = tensor([-1, 40, 2**32 + 1, -(2**40), 2**31 - 1, -2], device, torch.int64)
    table[1] = -1
    table[3, 5:] = 0
    k[0] = torch.nan
    starts = tensor([[-(2**40), 30], [0, 0], [2**32, 50], [3, 59]], device, torch.int64)
    ends = tensor([[2**40, 100], [192, 5], [2**33, -7], [60, 60]], device, torch.int64)
    check(kernel, q, k, weights, 50, starts=starts, ends=ends, block_table=table)


@pytest.mark.parametrize("q_dtype", [BF16, FP8])
def test_scores_are_as_precise_as_their_inputs(kernel, device, q_dtype):
    """A 16-bit q that were rounded to e4m3 would move the scores by several percent of their spread."""
    q, k, weights, _ = operands(device, (11,), (700,), 64 if q_dtype == FP8 else 32, q_dtype=q_dtype)
    factor = 1.0 if q_dtype == FP8 else 1e20  # This is far outside the range of fp16.
    q = (torch.randn(q.shape, device=device) * factor).to(q_dtype)
    k = torch.randn(k.shape, device=device).to(FP8)
    weights = torch.randn_like(weights)
    scales = torch.rand(700, device=device)
    starts = tensor([0] * 11, device)
    lists = kernel.top_keys(q, k, weights, 300, starts=starts, ends=starts + 700, k_scales=scales).long()
    scores = key_scores(q, k, weights, scales)
    assert (lists.diff() > 0).all() and (lists >= 0).all()
    overtaken = scores.scatter(1, lists, -torch.inf).amax(1) - scores.gather(1, lists).amin(1)
    assert (overtaken <= (2e-3 if q_dtype == FP8 else 1e-5) * scores.std()).all()


def rows_of_scores(keys):
    index = torch.arange(keys)
    noise = torch.randn(keys)
    special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-40, -1e-40, 3e38, -3e38])
    return {
        "random": noise,
        "equal": noise * 0,
        "ascending": index.float(),
        "descending": -index.float(),
        "few values": noise.round(),
        "ties at the cutoff": (noise - 2.5).relu(),
        "in few columns": noise + 100 * (index % 1024 < 150),
        "special": special[torch.randint(10, (keys,))],
        "sparse special": torch.where(index % 37 == 0, special[index // 37 % 10], -torch.inf),
    }


@pytest.mark.parametrize("name", rows_of_scores(1))
@pytest.mark.parametrize("spread", [False, True])
def test_the_choice_is_exact_for_any_scores(kernel, portable_device, plan, name, spread):
    plan(MIN_SPREAD_KEYS=0 if spread else 2**30)
    q, k, weights, scales = with_scores(rows_of_scores(9000 if spread else 4100)[name], portable_device)
    check(kernel, q, k, weights, 400, k_scales=scales)


@pytest.mark.parametrize("count", [1, 512, 4097, 6000])
def test_any_count(kernel, portable_device, count):
    q, k, weights, scales = with_scores((torch.randn(4500) * 50).round(), portable_device)
    check(kernel, q, k, weights, count, k_scales=scales)


def test_a_long_row_with_few_pages_present(kernel, portable_device):
    q, k, weights, scales = operands(portable_device, (3, 1), (30, 64))
    table = torch.full((3, 20), -1, dtype=torch.int32, device=portable_device)
    table[0, 19] = 3
    table[1, ::16] = 7
    ends = tensor([[1280]] * 3, portable_device)
    lists = kernel.top_keys(q, pack_pages(k, scales["k_scales"]), weights, 100, ends=ends, block_table=table)
    assert_same_lists(lists, expected_lists(q, k, weights, 100, block_table=table, **scales))


def test_nan_and_infinity_in_the_operands(kernel, device):
    q, k, weights, _ = operands(device, (11,), (200,), heads=24, q_dtype=BF16, k_dtype=BF16)
    q[:, :, 0] = 1
    q[1, 5, 7] = torch.nan
    weights = weights.abs() + 1
    weights[2] *= -1
    k[3, 0] = torch.inf
    k[4, 0] = -torch.inf
    k[5, 9] = torch.nan
    starts = tensor([0] * 11, device)
    check(kernel, q, k, weights, 10, starts=starts, ends=starts + 200)


def test_several_passes_and_smaller_groups(kernel, blind_device, plan):
    q, k, weights, scales = operands(blind_device, (11,), (300,))
    starts = tensor([0] * 11, blind_device)
    ends = torch.arange(290, 301, device=blind_device).int()
    for rows in (4, 1):
        plan(SCRATCH_BYTES=rows * 6000)
        check(kernel, q, k, weights, 20, starts=starts, ends=ends, **scales)


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_random_calls(kernel, request, backend):
    if backend == "interpreter":
        request.getfixturevalue("interpreter")

    @settings(max_examples=150 if backend == "cpu" else 25)
    @given(st.data())
    def run(data):
        def draw(*values):
            return data.draw(st.sampled_from(values))

        def maybe_strided(x):
            return draw(x, torch.stack([x, x], -1)[..., 1])

        torch.manual_seed(data.draw(st.integers(0, 2**16)))
        q_dtype = draw(BF16, torch.float16, torch.float32, FP8)
        page_size = draw(0, 1, 5, 16, 64, 128)
        queries = draw((2,), (1, 3), (2, 5)) if page_size else draw((1,), (3,), (9,))
        positions = draw(1, 70, 260)
        keys = (positions // page_size + 2, page_size) if page_size else (positions,)
        shape = draw(1, 3, 16, 40, 70), draw(1, 8, 20, 128)
        q, k, weights, options = operands("cpu", queries, keys, *shape, q_dtype, draw(q_dtype, FP8))
        if page_size:
            table = torch.randint(-1, len(k) + 1, (len(q), len(k) - 1))
            options["block_table"] = table.to(draw(torch.int32, torch.int64, torch.int16))
        for name, high in (("starts", positions // 2 + 1), ("ends", positions + 9)):
            if draw(True, False):
                options[name] = torch.randint(-3, high, queries).to(draw(torch.int32, torch.int64, torch.int8))
        options = {name: maybe_strided(x) for name, x in options.items()}
        weights = weights.to(draw(torch.float32, BF16, torch.float16))
        count = draw(1, 7, 64, 300)
        check(kernel, *map(maybe_strided, (q, k, weights)), count, max_keys=draw(None, 0, 65), **options)

    run()


def test_nothing_to_choose(kernel, portable_device):
    q, k, weights, _ = operands(portable_device, (2,), (5,), 1, 16, torch.float32, torch.float32)
    assert kernel.top_keys(q[:0], k, weights[:0], 3).shape == (0, 3)
    assert kernel.top_keys(q, k, weights, 0).shape == (2, 0)
    assert kernel.top_keys(q, k[:0], weights, 3).tolist() == [[-1] * 3] * 2
    check(kernel, q, k, weights, 3)  # The cache has grown, under the same signature.


def test_the_keys_between_ranges_cost_nothing(kernel, interpreter, monkeypatch):
    score = internal(kernel, "_device.top_keys.score")
    tiles = []
    original = score.store_ranks
    monkeypatch.setattr(score, "store_ranks", lambda *arguments: tiles.append(original(*arguments)))
    q, k, weights, _ = operands("cpu", (4,), (40000,), 2, 8, BF16, BF16)
    starts = torch.arange(4) * 10048
    check(kernel, q, k, weights, 5, starts=starts, ends=starts + 100, max_keys=100)
    assert len(tiles) == 4 * 2


@pytest.mark.parametrize("keys", [0, 1, 4096, 131072, 2**20 + 1, 2**23, 2**25])
@pytest.mark.parametrize("count", [1, 2048, 2**25])
def test_scratch_memory_is_bounded(kernel, keys, count):
    plan = internal(kernel, "_gpu.top_keys.plan")
    members = plan.max_members(keys, count)
    for groups in (1, 513, 10**6):
        passes = plan.cut_into_passes(groups, members, keys, count)
        assert 0 < 4 * passes.groups * members * passes.pitch <= 256e6
        assert passes.groups <= plan.MAX_GROUPS


def decoding_step(rows, pages):
    """Every row reads the same pages, in an order of its own."""
    q, k, weights, scales = operands("cuda", (rows, 1), (pages, 64))
    table = torch.rand(rows, pages, device="cuda").argsort().int()
    ends = torch.full((rows, 1), pages * 64, dtype=torch.int32, device="cuda")
    return q, k, weights, scales["k_scales"], {"ends": ends, "block_table": table}


def test_one_graph_serves_any_lengths(kernel, gpu_path):
    q, k, weights, scales, options = decoding_step(3, 2100)
    pages = pack_pages(k, scales)
    kernel.top_keys(q, pages, weights, 2048, **options)
    graph, lists = capture(lambda: kernel.top_keys(q, pages, weights, 2048, **options))
    for lengths in ([134400, 0, 2049], [4097, 70001, 4096]):
        options["ends"].copy_(tensor(lengths, "cuda")[:, None])
        graph.replay()
        assert_same_lists(lists, expected_lists(q, k, weights, 2048, k_scales=scales, **options))


def test_pages_past_four_gigabytes(kernel, gpu_path):
    q, k, weights, scales, options = decoding_step(2, 100)
    first = 2**32 // (64 * 132)
    pool = torch.empty(first + 100, 64, 1, 132, dtype=torch.uint8, device="cuda")
    pool[first:] = pack_pages(k, scales)
    lists = kernel.top_keys(q, pool, weights, 2048, ends=options["ends"], block_table=options["block_table"] + first)
    assert_same_lists(lists - first * 64, expected_lists(q, k, weights, 2048, k_scales=scales, **options))


def test_beside_a_busy_process(kernel, gpu_path):
    q, k, weights, scales, options = decoding_step(64, 1024)
    pages = pack_pages(k, scales * torch.rand_like(scales))

    def steps():
        return [kernel.top_keys(q, pages, weights, 2048, **options) for _ in range(20)]

    assert disturbed_runs(steps, torch.equal, repeats=20) == 0
