"""Compiling and launching for real targets, with no GPU."""

from importlib.metadata import version
from itertools import product

import pytest
from common.loading import internal, make_gpu
from support import make_problem

pytest.importorskip("triton")
from common.offline import SHARED_MEMORY, offline


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(kernel, capability):
    (loaded,) = offline(kernel, capability, "compile_all")
    kernels = [entry for entries in loaded.values() for entry in entries]
    names = "attention", "plan", "merge_listed", "merge_splits", "append", "query_gradients", "key_gradients"
    names += ("mask_gradients", "mark_cells")
    names += tuple(f"resident_{name}" for name in ("store", "score", "rank", "list", "place", "fetch"))
    assert {entry["name"] for entry in kernels} == {
        "merge_states",
        "begin_packed_batch",
        *(f"hydra_{name}" for name in names),
    }
    assert max(entry["shared"] for entry in kernels) <= SHARED_MEMORY[capability]
    assert {entry["stray_atomics"] for entry in kernels} == {None, 0}  # None is for a kernel that was not searched.
    if capability == 90:
        tuned = [
            "decode",
            "decode batch",
            "decode odd batch",
            "decode in pairs",
            "decode many",
            "paged decode",
            "prefill",
            "short prefill",
        ]
        assert {name: loaded[name][0]["spilled"] for name in tuned} == dict.fromkeys(tuned, 0)
        assert not any(entry["spilled"] for entry in loaded["resident"])
        (listed,) = (entry for entry in loaded["narrow values"] if entry["name"] == "hydra_attention")
        assert listed["spoilt_descriptors"] == 0


@pytest.fixture(scope="module")
def gluon(kernel):
    (loaded,) = offline(kernel, 90, "compile_hopper")
    return loaded


def test_no_gluon_kernel_reuses_the_memory_of_a_valid_barrier(gluon):
    assert min(entry["barriers"] for entry in gluon) >= 16
    assert [(entry["name"], fault) for entry in gluon for fault in entry["barrier_faults"]] == []


def test_the_thread_that_draws_work_rejoins_its_warp(gluon):
    assert {entry["stray_atomics"] for entry in gluon if entry["name"] == "hydra_hopper_listed"} == {0}
    assert not any(entry["stray_atomics"] for entry in gluon)


def test_every_product_finds_its_descriptors_written(gluon):
    assert {entry["unset_descriptors"] for entry in gluon} == {0}


def test_the_hopper_kernels_compile_without_spills(gluon):
    forward, backward = ([x["spilled"] for x in gluon if x["name"].endswith(name)] for name in ("forward", "backward"))
    assert (len(forward), len(backward)) == (8, 2)
    # Triton's switch between the warps' roles spills some scalars, such as the thread's id. A tile is 128 bytes.
    assert max(forward + backward) < 128
    *narrower, widest = forward  # At 512 dims, four scalars spill.
    assert (not any(narrower) and widest <= 16) or not version("triton").startswith("3.6.")
    listed = [x["spilled"] for x in gluon if x["name"].endswith("listed")]
    assert len(listed) == 4
    assert max(listed) < 128


def test_the_eight_bit_kernels_compile_soundly(kernel):
    (loaded,) = offline(kernel, 90, "compile_eight_bit")
    assert {"hydra_find_centres", "hydra_quantise", "hydra_widen"} <= {entry["name"] for entry in loaded}
    gluon = [entry for entry in loaded if "barriers" in entry]
    assert [entry["name"] for entry in gluon] == ["hydra_eight_bit_forward"] * 2 + ["hydra_hopper_listed"] * 2
    assert not any(entry["barrier_faults"] or entry["stray_atomics"] for entry in gluon)
    assert [entry["unset_descriptors"] for entry in gluon] == [0] * 4
    assert max(entry["spilled"] for entry in loaded) < 128


def test_warming_up_covers_e4m3_queries(kernel):
    ((needed, missed),) = offline(kernel, 90, "serve_e4m3_queries")
    assert needed >= 5
    assert missed == 0


def test_the_sweeps_fit_and_keep_their_barriers(kernel):
    (loaded,) = offline(kernel, 90, "compile_hopper_training")
    sweeps = {name: [x for x in entries if x["name"].endswith("sweep")] for name, entries in loaded.items()}
    assert {name: len(entries) for name, entries in sweeps.items()} == {"frugal": 2, "widest": 3, "options": 3}
    assert max(x["spilled"] for x in sweeps["frugal"] + sweeps["widest"]) < 128
    for entry in (entry for entries in loaded.values() for entry in entries):
        assert (entry["barrier_faults"], entry["stray_atomics"], entry["spoilt_descriptors"]) == ([], 0, 0)


def test_every_pair_of_dims_has_sweeps_with_room_for_their_values(kernel):
    configs_of = internal(kernel, "_gpu.hopper.sweep_plan").sweep_configs
    for dim, v_dim in product(range(8, 513, 8), repeat=2):
        configs = configs_of(make_problem(kernel, head_dim=dim, value_dim=v_dim), make_gpu(kernel, (9, 0), 132), 1)
        assert min(config.v_stages for config in configs) >= 1
        assert [sum(x.sums_qk for x in configs), sum(x.sums_v for x in configs)] == [2, 1]


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "changes", "forward", "members"),
    [
        (1, 8192, 8192, {}, True, 1),
        (8, 2048, 2048, {}, True, 4),
        (16, 512, 512, {}, True, None),
        (1, 512, 512, {}, True, 1),
        (1, 512, 512, {"kv_heads": 32}, True, None),
        (8, 256, 256, {}, True, None),
        (1, 256, 256, {}, False, None),
        (64, 4, 8192, {}, False, None),
        (1, 8192, 8192, {"head_dim": 256}, True, 1),
        (1, 8192, 8192, {"head_dim": 64}, True, 1),
        (1, 4096, 4096, {"head_dim": 64}, True, None),
        (1, 8192, 8192, {"element_size": 4}, False, None),
        (1, 8192, 8192, {"page_size": 16}, False, None),
    ],
)
def test_which_calls_take_the_hopper_kernels(kernel, batch, queries, keys, changes, forward, members):
    planning = internal(kernel, "_gpu.hopper.plan")
    problem = make_problem(kernel, batch=batch, queries=queries, **changes)
    gpu = make_gpu(kernel, (9, 0), 132)
    assert (planning.why_not_forward(problem, gpu, keys, splits=1) is None) == forward
    assert (
        None if planning.why_not_backward(problem, gpu, keys) else planning.team_size(problem, gpu, keys)
    ) == members
    assert not planning.fuses(problem._replace(options=problem.options._replace(softcap=30.0)))
    assert planning.why_not_forward(problem, gpu._replace(capability=(10, 0)), keys, splits=1)


def test_no_two_blocks_of_a_long_decode_fit_on_a_multiprocessor_of_an_h200(kernel):
    ((loaded, launched),) = offline(kernel, 90, "decode_on_a_fast_bus")
    assert launched == [loaded["hydra_attention"], loaded["hydra_merge_splits"]]
    # A multiprocessor has 228 KiB, of which the driver takes 1 KiB for each block.
    assert 2 * (loaded["hydra_attention"] + 1024) > 228 * 1024
    assert loaded["hydra_merge_splits"] <= 16 * 1024


@pytest.mark.parametrize("page_size", [0, 1, 16])
@pytest.mark.parametrize("bandwidth", [3.35e12, 4.8e12])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_only_a_decode_of_few_blocks_reserves_shared_memory(kernel, page_size, bandwidth, dim):
    plan = internal(kernel, "_gpu.portable.plan").plan
    gpu = make_gpu(kernel, (9, 0), 132, bandwidth=bandwidth)
    problem = make_problem(kernel, head_dim=dim, indirect=True, page_size=page_size)
    plans = [plan(problem._replace(batch=batch), gpu) for batch in range(1, 100)]
    for each in plans:
        assert not each.config.min_shared_memory or each.items * each.splits(2**17) <= 132
    if dim == 256:
        assert plans[0].config.min_shared_memory and plans[7].config.min_shared_memory


@pytest.mark.parametrize("bandwidth", [3.35e12, 4.8e12])
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (16, 8, 256), (32, 16, 256), (32, 1, 128)])
def test_packed_decoding_has_one_kernel_for_all_batch_sizes(kernel, bandwidth, page_size, heads, kv_heads, dim):
    plan = internal(kernel, "_gpu.portable.plan").plan
    gpu = make_gpu(kernel, (9, 0), 132, bandwidth=bandwidth)
    problem = make_problem(kernel, heads=heads, kv_heads=kv_heads, head_dim=dim, indirect=True, page_size=page_size)
    assert len({plan(problem._replace(batch=batch, packed=batch), gpu).config for batch in range(1, 600)}) == 1


@pytest.mark.parametrize("changes", [{}, *({"batch": 16, "indirect": True, "page_size": size} for size in (0, 16))])
def test_a_faster_bus_gets_a_deeper_pipeline(kernel, changes):
    plan = internal(kernel, "_gpu.portable.plan").plan
    problem = make_problem(kernel, **changes)
    h100, h200 = (plan(problem, make_gpu(kernel, (9, 0), 132, bandwidth=rate)).config for rate in (3.35e12, 4.8e12))
    assert (h100.stages, h200.stages) == (3, 4)


@pytest.mark.parametrize(
    ("window", "changes", "in_place"),
    [
        (1024, {}, True),
        (128, {"queries": 4}, True),
        (1024, {"queries": 4}, False),
        (1024, {"head_dim": 256, "kv_heads": 2}, False),
    ],
)
def test_one_block_merges_a_window_on_pages_only_if_that_is_quick(kernel, window, changes, in_place):
    plan = internal(kernel, "_gpu.portable.plan").plan
    problem = make_problem(kernel, {"window_left": window - 1}, indirect=True, page_size=16, **changes)
    plans = [plan(problem._replace(batch=batch), make_gpu(kernel, (9, 0), 132)) for batch in (*range(1, 80), 3000)]
    assert plans[0].config.merge_in_place == in_place
    for each in plans:
        steps = each.config.merge_rounds * -(-each.splits(2**17) // each.config.merge_splits)
        assert steps <= 2 or not each.config.merge_in_place
    assert len({each.config.merge_in_place for each in plans[:26]}) == 1  # Larger batches may take other tiles.


@pytest.mark.parametrize("bandwidth", [3.35e12, 4.8e12])
@pytest.mark.parametrize("multiprocessors", [46, 108, 132])
@pytest.mark.parametrize(("heads", "dim", "page_size"), [(32, 128, 0), (32, 128, 16), (128, 64, 0), (256, 256, 0)])
def test_a_long_decode_has_blocks_for_half_the_gpu(kernel, bandwidth, multiprocessors, heads, dim, page_size):
    plan = internal(kernel, "_gpu.portable.plan").plan
    options = {"window_left": 1000} if page_size else {}
    problem = make_problem(kernel, options, heads=heads, head_dim=dim, indirect=bool(page_size), page_size=page_size)
    for batch in range(2, 300):
        planned = plan(problem._replace(batch=batch), make_gpu(kernel, (9, 0), multiprocessors, bandwidth=bandwidth))
        assert 2 * planned.items * planned.splits(2**17) >= multiprocessors, batch


@pytest.mark.parametrize(
    ("packed", "mapped"), [(8192, True), (8000, True), (6500, False), (6145, False), (2051, False)]
)
def test_chunks_on_long_keys_take_tensor_maps_only_if_each_fills_the_gpu(kernel, packed, mapped):
    problem = make_problem(kernel, batch=4, queries=2048, packed=packed)
    reason = internal(kernel, "_gpu.hopper.plan").why_not_forward(
        problem, make_gpu(kernel, (9, 0), 132), 2**17, splits=2
    )
    assert (reason is None) == mapped


def test_the_direct_route_passes_what_triton_would(kernel):
    (pairs,) = offline(kernel, 90, "launch_routes")
    assert [len(ordinary) for ordinary, _ in pairs] == [1, 2, 1, 1]
    for ordinary, direct in pairs:
        assert direct == ordinary


def test_a_model_needs_few_kernels_and_none_after_warming_up(kernel):
    ((batches, prompts, warmed_up),) = offline(kernel, 90, "serve_a_model")
    assert batches == [
        "begin_packed_batch",
        "hydra_attention",
        "hydra_hopper_listed",
        "hydra_merge_listed",
        "hydra_plan",
    ]
    assert prompts == ["hydra_attention", "hydra_hopper_forward"]
    assert warmed_up == []


@pytest.mark.parametrize("capability", [86, 90])
def test_warming_up_covers_fp8_and_unpacked_queries_at_every_batch_size(kernel, capability):
    in_fp8, counts = offline(kernel, capability, "serve_in_fp8", "warm_up_models")
    assert in_fp8 == [6, 0]
    needed, missed = zip(*counts, strict=True)
    assert not any(missed)
    assert min(needed) > 0
    assert max(needed[:7]) <= 4  # The last has three numbers of queries.


def test_threads_that_prepare_their_first_calls_import_nothing_of_triton(kernel):
    assert offline(kernel, 90, "late_imports") == [[]]


def test_a_growing_cache_compiles_nothing(kernel):
    assert offline(kernel, 90, "grow") == [[1, 0, 2, 0]]
