"""`top_keys` beside bad input, the rest of torch, and the compiler."""

import pytest
import torch
from common.offline import SHARED_MEMORY
from support import FP8, run_offline
from test_torch_policy import Watch, Wrapped, freed
from top_keys_cases import assert_same_lists, expected_lists, integers
from torch._subclasses import FakeTensorMode


def flat_call(device="cpu", keys=50):
    q, k, weights = (integers(*shape, device=device) for shape in ((3, 2, 16), (keys, 16), (3, 2)))
    return {"q": q, "k": k, "weights": weights, "count": 4, "ends": torch.tensor([2, 30, 99], device=device)}


def paged_call():
    pages = torch.zeros(5, 8, 1, 20, dtype=torch.uint8)
    return flat_call() | {"k": pages, "block_table": torch.zeros(3, 2, dtype=torch.int32)}


def huge(*shape):
    return torch.zeros(()).expand(shape)


@pytest.mark.parametrize(
    ("call", "name", "change", "error"),
    [
        (flat_call, "q", lambda x: None, TypeError),
        (flat_call, "q", torch.Tensor.double, TypeError),
        (flat_call, "q", lambda x: x[None], ValueError),
        (flat_call, "q", lambda x: x[:, :0], ValueError),
        (flat_call, "q", lambda x: x.repeat(1, 1, 9), ValueError),
        (flat_call, "k", torch.Tensor.half, TypeError),
        (flat_call, "k", torch.Tensor.to_sparse, TypeError),
        (flat_call, "k", lambda x: x[:, :8], ValueError),
        (flat_call, "k", lambda x: x[None], ValueError),
        (flat_call, "k", lambda x: x.to("meta"), ValueError),
        (flat_call, "k", freed, ValueError),
        (flat_call, "weights", torch.Tensor.int, TypeError),
        (flat_call, "weights", lambda x: x[:2], ValueError),
        (flat_call, "count", lambda x: -1, ValueError),
        (flat_call, "count", lambda x: 2**26, ValueError),
        (flat_call, "count", float, TypeError),
        (flat_call, "ends", torch.Tensor.float, TypeError),
        (flat_call, "ends", lambda x: x[:1], ValueError),
        (flat_call, "starts", lambda x: 0, TypeError),
        (flat_call, "max_keys", lambda x: -1, ValueError),
        (flat_call, "k_scales", lambda x: torch.ones(50), ValueError),
        (paged_call, "k", lambda x: x[..., :16], ValueError),
        (paged_call, "k", lambda x: x[:, ::2], ValueError),
        (paged_call, "k", lambda x: x.repeat(1, 1, 2, 1), ValueError),
        (paged_call, "k", lambda x: torch.zeros(801, dtype=x.dtype)[1:].view(x.shape), ValueError),
        (paged_call, "k", lambda x: huge(2**28, 8, 16), ValueError),
        (paged_call, "k_scales", lambda x: torch.ones(5, 8), ValueError),
        (paged_call, "block_table", lambda x: x[:2], ValueError),
        (paged_call, "block_table", torch.Tensor.float, TypeError),
    ],
)
def test_bad_input_is_named_after_a_good_call(kernel, call, name, change, error):
    arguments = call()
    kernel.top_keys(**arguments)
    with pytest.raises(error, match=f"^{name} "):
        kernel.top_keys(**arguments | {name: change(arguments.get(name))})


def test_what_grows_with_the_keys_is_checked_in_every_call(kernel):
    arguments = flat_call()
    arguments |= {"k": arguments["k"].to(FP8), "k_scales": torch.ones(50)}
    kernel.top_keys(**arguments)
    with pytest.raises(ValueError, match=r"^k_scales must have shape \[50\]"):
        kernel.top_keys(**arguments | {"k_scales": torch.ones(49)})
    arguments = flat_call() | {"k": huge(2**26, 16)}
    assert kernel.top_keys(**arguments, max_keys=10)[2].tolist() == [95, 96, 97, 98]
    with pytest.raises(ValueError, match=r"^max_keys must be at most"):
        kernel.top_keys(**arguments)


def test_tensors_without_memory_give_shapes(kernel):
    arguments = flat_call()
    mode = FakeTensorMode()
    for convert in (lambda x: x.to("meta"), mode.from_tensor):
        lists = kernel.top_keys(**{name: convert(x) if name != "count" else x for name, x in arguments.items()})
        assert (lists.shape, lists.dtype) == ((3, 4), torch.int32)


def test_modes_subclasses_and_views_change_nothing(kernel, portable_device):
    arguments = flat_call(portable_device)
    expected = expected_lists(**arguments)
    with Watch() as watch:
        assert_same_lists(kernel.top_keys(**arguments), expected)
    assert "top_keys" in watch.seen
    for name in ("q", "k", "weights"):
        for change in (Wrapped, lambda x: torch._neg_view(-x), lambda x: x.clone().requires_grad_()):
            assert_same_lists(kernel.top_keys(**arguments | {name: change(arguments[name])}), expected)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(lambda q: kernel.top_keys(**arguments | {"q": q}))(arguments["q"][None])


def test_autocast_does_not_round_the_scores(kernel):
    q, k, weights = torch.ones(1, 1, 1), 1 - torch.arange(9.0)[:, None] * 1e-6, torch.ones(1, 1)
    with torch.autocast("cpu"):
        assert kernel.top_keys(q, k, weights, 2).tolist() == [[0, 1]]


def test_one_compiled_graph_serves_a_growing_cache(kernel, portable_device):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def choose(q, k, weights, count, ends):
        return kernel.top_keys(q, k, weights, count, ends=ends, max_keys=len(k) - 7)

    torch.compiler.reset()
    compiled = torch.compile(choose, fullgraph=True, dynamic=True, backend=backend)
    for keys in (50, 77):
        arguments = flat_call(portable_device, keys)
        assert_same_lists(compiled(**arguments), expected_lists(**arguments, max_keys=keys - 7))
    assert len(graphs) == 1


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_every_kernel_compiles_and_fits(kernel, capability):
    pytest.importorskip("triton")
    result = run_offline(kernel, "offline_top_keys.py", capability)
    assert result["same_routes"]
    assert result["loaded"].pop("other sizes") == []
    for case, kernels in result["loaded"].items():
        (scoring,) = [x for x in kernels if x["name"].endswith("score")]
        specialised = capability == 90 and not case.startswith(("fp32", "portable"))
        assert ("hopper" in scoring["name"]) == specialised, case
        # At least two blocks of the Hopper kernel must fit on a multiprocessor.
        assert scoring["shared"] <= (SHARED_MEMORY[90] // 2 - 512 if specialised else SHARED_MEMORY[capability]), case
        # On Triton 3.9, a few registers spill while a block loads its heads.
        assert all(x["spilled"] <= 128 for x in kernels), (case, kernels)
