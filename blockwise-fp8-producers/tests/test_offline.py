"""The linear layers' GPU code without a GPU: it is compiled for each target, and its plans are checked."""

from itertools import product

import pytest
import torch
from common.loading import internal, make_gpu
from linear_support import random_rows, random_weight

pytest.importorskip("triton")
from common.offline import SHARED_MEMORY, offline

HOPPER = "blockwise_fp8_producers_hopper_product"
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
    hoppers = [each for kernels in found.values() for each in kernels if each["name"] == HOPPER]
    assert len(hoppers) == (6 if capability == 90 else 0)
    assert all(each["barriers"] and not each["barrier_faults"] for each in hoppers)


def test_the_direct_launch_passes_what_tritons_does(kernel):
    (calls,) = offline(kernel, 90, "routes")
    assert [len(direct) for _, direct in calls] == [1, 1, 2]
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


@pytest.mark.parametrize(
    ("leading", "name", "bounds", "tiles"),
    [
        ((4, 200), "counts", [129, 0, 999, 128], [(0, 0, 129), (0, 128, 129), (2, 0, 200), (2, 128, 200), (3, 0, 128)]),
        ((300,), "offsets", [1, 1, 131, 290], [(0, 0, 1), (2, 1, 131), (2, 129, 131), (3, 131, 290), (3, 259, 290)]),
    ],
)
@pytest.mark.parametrize("triton_path", ["interpreter"], indirect=True)
def test_the_planner_lists_the_tiles_and_clears_the_other_rows(kernel, triton_path, leading, name, bounds, tiles):
    problems = internal(kernel, "_gpu.problem")
    operands = kernel._operands.Operands(
        *random_rows(*leading, 128)[:2], *random_weight(4, 1032, 128)[:2], torch.tensor(bounds)
    )
    call = problems.call_of(operands, problems.problem_of(operands, kernel._operands.Grouping(name), torch.float32))
    out = torch.ones(call.out.shape)
    planner = internal(kernel, "_gpu.hopper.planner").Planner(call)
    table = planner.run(operands.vector, out, stream=0)
    assert table[0] == len(tiles) and table[1:].view(-1, 3)[: len(tiles)].tolist() == list(map(list, tiles))
    is_live = torch.arange(leading[-1]) < (operands.vector[:, None] if name == "counts" else bounds[-1])
    assert torch.equal(out, is_live[..., None].expand_as(out).float())
