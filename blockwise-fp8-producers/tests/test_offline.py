"""The linear layers' GPU code without a GPU: it is compiled for each target, and its plans are checked."""

from itertools import product

import pytest
import torch
from common.loading import internal, make_gpu

pytest.importorskip("triton")
from common.offline import SHARED_MEMORY, offline

# sm_89 has FP8 tensor cores, and the shared memory of sm_86.
TARGETS = {**SHARED_MEMORY, 89: SHARED_MEMORY[86]}


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_it_compiles_and_fits(kernel, monkeypatch, capability):
    monkeypatch.setitem(SHARED_MEMORY, capability, TARGETS[capability])
    (found,) = offline(kernel, capability, "compile_all")
    for case, kernels in found.items():
        assert kernels, case
        for each in kernels:
            assert each["shared"] <= TARGETS[capability] and not each["stray_atomics"], (case, each)
            assert each["spilled"] == 0 or capability != 90, (case, each)


def test_the_direct_launch_passes_what_tritons_does(kernel):
    (calls,) = offline(kernel, 90, "routes")
    assert [len(direct) for _, direct in calls] == [1, 1, 1]
    assert all(through_triton == direct for through_triton, direct in calls)


@pytest.mark.parametrize("capability", TARGETS)
def test_every_plan_fits(kernel, capability):
    plan = internal(kernel, "_gpu.portable.plan")
    make_problem = internal(kernel, "_gpu.problem").Problem
    sizes = product(kernel._operands.Grouping, (1, 17, 64, 65, 200, 9999), (1, 576, 7168, 150000), (1, 7, 56))
    for (grouping, rows, columns, groups), multiprocessors in product(sizes, (24, 132)):
        experts = 1 if grouping.value == "dense" else 40
        problem = make_problem(grouping, experts, rows, columns, groups, torch.bfloat16)
        gpu = make_gpu(kernel, divmod(capability, 10), multiprocessors, TARGETS[capability])
        config = plan.config_of(problem, gpu)
        assert 2 <= config.stages <= plan.stages_for(config.block_m, config.block_n, 1, gpu), problem
        assert (config.splits - 1) * -(-groups // config.splits) < groups, problem
        if rows <= 64:
            assert config.splits == plan.config_of(problem._replace(rows=1), gpu).splits, problem


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_every_plan_for_hopper_is_one_that_the_kernel_takes(kernel, out_dtype):
    plan = internal(kernel, "_gpu.hopper.plan")
    make_problem = internal(kernel, "_gpu.problem").Problem
    row_counts = (1, 9, 17, 64, 65, 200, 700, 9999)
    sizes = product(kernel._operands.Grouping, row_counts, (8, 576, 4096, 150000), (1, 7, 8, 33, 112))
    for (grouping, rows, columns, groups), multiprocessors in product(sizes, (16, 114, 132)):
        problem = make_problem(grouping, 1 if grouping.value == "dense" else 40, rows, columns, groups, out_dtype)
        gpu = make_gpu(kernel, (9, 0), multiprocessors, TARGETS[90])
        tiling = plan.plan(problem, gpu)
        assert tiling.tile_rows in (8, 16, 32, 64, 128) and tiling.band >= 1, problem
        assert tiling.tile_rows == 128 or (tiling.parts == 1 and not tiling.staged), problem
        assert 3 <= tiling.stages <= plan.most_stages(tiling, tiling.staged, gpu), problem
        blocks = plan.grid_of(problem, tiling, resident=multiprocessors)
        assert 1 <= blocks <= plan.count_blocks(problem, tiling), problem
        assert blocks % (2 if tiling.paired else tiling.splits) == 0, problem
        if tiling.splits > 1:
            assert problem.is_dense and tiling.parts == 1 and tiling.splits <= groups, problem
            assert tiling.stages * (tiling.tile_rows + 128) * 128 >= 65536, "the merge lacks room"
        if rows <= 64:
            assert tiling.splits == plan.plan(problem._replace(rows=1), gpu).splits, problem
