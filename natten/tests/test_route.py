"""The switch that prints a call's plan."""

import torch
from common.loading import forget_calls, internal
from support import bind, random_inputs, with_gradients


def test_plans_are_printed_once_and_only_on_request(kernel, triton_device, monkeypatch, capsys):
    inputs = random_inputs(triton_device, (9,), dtype=torch.float32)
    internal(kernel, "_common.families")._print_once.cache_clear()
    with_gradients(bind(kernel.na1d, 3), inputs)
    assert not capsys.readouterr().err
    monkeypatch.setenv("NATTEN_PRINT_PLANS", "1")
    for _ in range(2):
        forget_calls(kernel, monkeypatch.setattr)
        with_gradients(bind(kernel.na1d, 3), inputs)
    lines = capsys.readouterr().err.splitlines()
    assert [line for line in lines if not line.startswith(" ")] == [
        "natten forward: the portable kernels",
        "natten backward: the portable kernels",
    ]
    assert sum(line.startswith("  not the Hopper kernels: the") for line in lines) == 2
    assert sum("warps=" in line for line in lines) == 3
