"""What `test_offline.py` compiles and launches with no GPU. `common/offline.py` says how."""

import json
import sys
from functools import partial

import torch
from common.loading import deterministic, internal, poisoned
from common.offline import both_routes, leaves, start
from support import bind, choose_family, pretend_gpu, random_inputs, with_gradients


def train(function, grid, **shape):
    inputs = random_inputs("cpu", grid, **{"dtype": torch.bfloat16, **shape})
    return with_gradients(function, inputs)


def with_options(kernel, grid, window, exact=False, **shape):
    inputs = random_inputs("cpu", grid, **{"dtype": torch.bfloat16, **shape})
    inputs.append(torch.zeros(inputs[0].shape[-2], *[2 * window - 1] * len(grid)))
    options = {"key_padding_mask": torch.zeros(1, *grid, dtype=torch.bool), "circular": True}
    with deterministic(exact):
        with_gradients(bind(kernel.neighborhood_attention_generic, window, **options), inputs)


def partial_grid(kernel, grid, window, sized, biased=False, **options):
    """Train the last frame of a batch with padded prompts."""
    q, *others = random_inputs("cpu", grid, dim=64, extras=3, dtype=torch.bfloat16)
    others += [torch.zeros(2, *[2 * size - 1 for size in window])] * biased
    options["additional_padding_mask"] = torch.zeros(1, 3, dtype=torch.bool)
    options["grid_sizes"] = torch.tensor([grid]) if sized else None
    with_gradients(bind(kernel.na2d, window, is_causal=(True, False), **options), [q[:, -1:], *others])


def with_tangents(kernel, grid, window, options=False, **shape):
    inputs = random_inputs("cpu", grid, **{"dtype": torch.bfloat16, **shape})
    masks = {}
    if options:
        inputs.append(torch.zeros(2, *[2 * window - 1] * len(grid)))
        masks["key_padding_mask"] = torch.zeros(1, *grid, dtype=torch.bool)
        masks["additional_padding_mask"] = torch.zeros(1, shape["extras"], dtype=torch.bool)
        masks["grid_sizes"] = torch.tensor([grid])
    function = bind(kernel.neighborhood_attention_generic, window, **masks)
    if options:  # The query has no tangent.
        function = partial(function, inputs.pop(0))
    torch.func.jvp(function, tuple(inputs), tuple(inputs))


def unfused(kernel, grid, window, dim, dtype, **options):
    qk, av = (getattr(kernel.functional, f"na{len(grid)}d_{name}") for name in ("qk", "av"))
    inputs = [
        *torch.zeros(3, 1, 2, *grid, dim, dtype=dtype),
        torch.zeros(2, *[2 * window - 1] * len(grid), dtype=dtype),
    ]
    with_gradients(lambda q, k, v, rpb: av(qk(q, k, window, rpb=rpb, **options), v, window, **options), inputs)


def compile_all(kernel, driver):
    """What was loaded for each of a spread of problems. Triton raises if one needs too much shared memory."""
    lengths, full = torch.tensor([9], dtype=torch.int32), torch.float32
    unaligned = bind(kernel.na3d, 2, stride=2, dilation=2, is_causal=True, scale=-1.0, return_lse=True)
    cases = {
        "large": lambda: train(bind(kernel.na2d, 48), (48, 48), dim=128),
        "256": lambda: train(bind(kernel.na1d, 2048), (2048,), dim=256, extras=1),
        "wide fp32": lambda: train(bind(kernel.na1d, 5), (8,), dim=256, v_dim=128, dtype=full),
    }
    if driver.capability in (86, 90):  # the smallest GPU, and the tuned one
        cases |= {
            "small": lambda: train(bind(kernel.na2d, 7), (8, 8), dim=64),
            "medium": lambda: train(bind(kernel.na2d, 21), (21, 21), dim=64),
            "strided": lambda: train(bind(kernel.na2d, 48, 16), (48, 48), dim=128, extras=70),
            "fp32": lambda: train(bind(kernel.na2d, 5), (8, 8), dim=128, dtype=full),
            "every option": lambda: train(unaligned, (4, 4, 4), heads=3, kv_heads=1, dim=7, v_dim=255, extras=1),
            "packed": lambda: train(bind(kernel.attention, seqlens_Q=lengths, seqlens_KV=lengths), (9,), dim=72),
            "options": lambda: with_options(kernel, (8, 8), 7, dim=32),
            "fp32 options": lambda: with_options(kernel, (4, 4, 4), 3, exact=True, dim=128, dtype=full),
            "unfused": lambda: unfused(kernel, (8, 8), 7, 32, torch.bfloat16),
            "fp32 unfused": lambda: unfused(kernel, (9,), 5, 128, full, is_causal=True),
        }
    else:
        cases["unfused"] = lambda: unfused(kernel, (9,), 3, 16, torch.float16)
        cases["options"] = lambda: with_options(kernel, (9,), 3, dim=16)
    if driver.capability == 90:
        cases["pieces"] = lambda: train(bind(kernel.na2d, 32), (32, 32), dim=72, v_dim=96)
        cases["streamed"] = lambda: partial_grid(kernel, (48, 48), (48, 48), sized=False)
        cases["sized"] = lambda: partial_grid(kernel, (8, 8), (3, 1), True, True, dilation=2, circular=(False, True))
    cases["tangent"] = lambda: with_tangents(kernel, (8, 8), 7, dim=128)
    if driver.capability == 86:
        cases["tangent options"] = lambda: with_tangents(kernel, (9,), 3, options=True, dim=72, extras=3)
        cases["fp32 tangent"] = lambda: with_tangents(kernel, (8, 8), 5, dim=128, dtype=full)
    cases["merge"] = lambda: kernel.merge_attentions([torch.zeros(1, 2, 3, 8)] * 2, [torch.zeros(1, 2, 3)] * 2)
    found = {}
    for name, run in cases.items():
        run()
        found[name], driver.loaded = driver.loaded, []
    return found


def compile_hopper(kernel, driver):
    """What the Gluon kernels' self-check loads, and then their other plain forms."""
    internal(kernel, "_gpu.choose")._SAMPLE(torch.device("cpu"))
    choose_family(kernel, setattr, gluon=True)
    train(bind(kernel.na3d, (18, 24, 24), (16, 8, 8)), (18, 24, 24), dim=128)
    train(bind(kernel.na1d, 300, return_lse=True), (300,), dim=128, kv_heads=1, dtype=torch.float16)
    kernel.na2d(*random_inputs("cpu", (40, 40), dim=256, dtype=torch.bfloat16), 33, is_causal=True)
    train(bind(kernel.na2d, (3, 9), dilation=2, return_lse=True), (20, 20), dim=64, dtype=torch.float16)
    return [entry for entry in driver.loaded if "barriers" in entry]


def compile_eight_bit(kernel, driver):
    """What the self-check of `precision="fp8"` loads, then a video's kernels, and those with every other option."""
    driver.looks_for_strays = True
    internal(kernel, "_gpu.choose")._EIGHT_BIT_SAMPLE(torch.device("cpu"))
    video = random_inputs("cpu", (30, 24, 24), heads=1, dim=128, dtype=torch.bfloat16)
    kernel.na3d(*video, (18, 24, 24), (16, 8, 8), precision="fp8")
    q, k, v = random_inputs("cpu", (900,), kv_heads=1, dim=64, dtype=torch.float16)
    options = {"dilation": 3, "is_causal": True, "key_padding_mask": torch.zeros(1, 900, dtype=torch.bool)}
    kernel.na1d(q[:, 300:], k, v, 100, return_lse=True, precision="fp8", **options)
    return [entry for entry in driver.loaded if entry["name"] != "natten_forward"]


def compile_hopper_options(kernel, driver):
    """What the warp-specialised kernels load for all their options, as the fused kernel and as sweeps."""
    choose_family(kernel, setattr, gluon=True)
    masks = {
        "key_padding_mask": torch.zeros(1, 32, 32, dtype=torch.bool),
        "additional_padding_mask": torch.zeros(1, 3, dtype=torch.bool),
    }
    train(bind(kernel.na2d, 16, dilation=(1, 2), circular=(True, False), **masks), (32, 32), dim=72, extras=3)
    q, *others = random_inputs("cpu", (300,), dim=256, v_dim=192, extras=3, dtype=torch.bfloat16)
    with_gradients(bind(kernel.na1d, 200, is_causal=True), [q[:, -100:], *others])
    return [entry for entry in driver.loaded if "barriers" in entry]


def launch_routes(kernel, driver):
    """Return what the C launcher gets from both routes, for both passes."""
    inputs = random_inputs("cpu", (48, 48), dim=128, dtype=torch.bfloat16)
    return both_routes(kernel, driver, lambda: with_gradients(bind(kernel.na2d, 48), inputs, inputs[:1]))


def repeat_inference(kernel, driver):
    """Return for each call whether it has a shortcut, and whether a second one launches what the first did."""
    results = {}
    internal(kernel, "_common.runtime").allocate = lambda *layout: results.setdefault(layout, poisoned(*layout))
    prepared = internal(kernel, "_common.prepared")
    found = []
    for size, dim, return_lse in ((7, 64, False), (7, 64, True), (48, 128, False)):
        inputs = random_inputs("cpu", (48, 48), dim=dim, dtype=torch.bfloat16)
        prepared.known.clear()
        driver.launches.clear()
        first, second = (kernel.na2d(*inputs, size, return_lse=return_lse) for _ in range(2))
        assert all(x is y for x, y in zip(leaves(first), leaves(second), strict=True))
        shortcut = any(key[0] == "shortcut" and value for key, value in prepared.known.items())
        numbers = [[x for x in leaves(launch) if isinstance(x, (int, float))] for launch in driver.launches]
        found.append((shortcut, len(numbers) == 2 and numbers[0] == numbers[1]))
    return found


def resize(kernel, driver):
    """How many kernels the first size loads, and how many all later ones do."""
    counts = []
    for sizes in ([(1, 8, 8)], [(2, 7, 7), (3, 16, 17), (16, 33, 64), (1, 100, 9)]):
        for batch, *grid in sizes:
            train(bind(kernel.na2d, 7), grid, batch=batch, dim=64)
        counts.append(len(driver.loaded))
        driver.loaded.clear()
    return counts


def main(package, capability, shared_memory, *jobs):
    kernel, driver = start(package, capability, shared_memory)
    pretend_gpu(kernel, setattr, divmod(int(capability), 10))
    choose_family(kernel, setattr, gluon=False)
    print(json.dumps([globals()[job](kernel, driver) for job in jobs]))


if __name__ == "__main__":
    main(*sys.argv[1:])
