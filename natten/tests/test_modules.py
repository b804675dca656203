"""The layers, and training with them."""

import copy
import io
import pickle
import re
import warnings
from collections import OrderedDict

import pytest
import torch
from plain_module import assert_as_plain, plain_forward
from support import assert_same_bits, bind, random_inputs, reference, with_gradients
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


@pytest.mark.kernels_ci
@pytest.mark.parametrize("grid", [(12,), (5, 6), (4, 4, 5)], ids=str)
def test_a_checkpoint_in_nattens_format(kernel, device, grid):
    state = {"qkv.weight": (72, 24), "qkv.bias": (72,), "proj.weight": (24, 24), "proj.bias": (24,)}
    state = {name: torch.randn(shape, device=device) / 5 for name, shape in state.items()}
    layer = getattr(kernel, f"NeighborhoodAttention{len(grid)}D")(24, 2, 3, stride=2, qk_scale=0.4).to(device)
    assert list(layer.state_dict()) == list(state)
    layer.load_state_dict(state)

    x = torch.randn(1, *grid, 24, device=device)
    q, k, v = (part.unflatten(-1, (2, 12)) for part in (x @ state["qkv.weight"].T + state["qkv.bias"]).chunk(3, -1))
    out, _ = reference.masked_attention(q, k, v, reference.neighborhood_mask(grid, 3, 2), 0.4)
    torch.testing.assert_close(copy.deepcopy(layer)(x), out.flatten(-2) @ state["proj.weight"].T + state["proj.bias"])


def test_constructor_options(kernel):
    layer = kernel.NeighborhoodAttention2D(8, 2, 3, 1, (1, 2), True, False, None, 1.0)  # in NATTEN's order
    assert (layer.kernel_size, layer.dilation, layer.is_causal, layer.scale) == ((3, 3), (1, 2), (True, True), 0.5)
    assert "qkv.bias" not in layer.state_dict() and "dilation=(1, 2)" in repr(layer)
    x = torch.randn(1, 6, 6, 8)
    assert not layer(x).any() and layer.eval()(x).any()


def test_a_circular_layer_loads_the_same_checkpoint(kernel, device):
    plain = kernel.NeighborhoodAttention2D(32, 2, 3, rel_pos_bias=True)
    layer = kernel.NeighborhoodAttention2D(32, 2, 3, rel_pos_bias=True, circular=(False, True))
    layer.load_state_dict(plain.state_dict())
    assert "circular=(False, True)" in repr(layer) and "circular" not in repr(plain)
    assert_as_plain(layer.to(device), torch.randn(1, 4, 5, 32, device=device), 3, circular=(False, True))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_with_masks_and_sizes(kernel, device, compiled):
    """Each sample equals the layer on its corner alone, with its real text tokens, whatever the rest holds."""
    layer = kernel.NeighborhoodAttention2D(16, 1, 3).to(device)
    x, grad = torch.randn(2, 2, 4, 5, 16, device=device)
    keys, values = torch.randn(2, 2, 3, 1, 16, device=device)
    hidden = torch.rand(2, 4, 5, device=device) < 0.3
    sizes, prompts = [(4, 3), (3, 5)], [3, 1]
    expected = torch.zeros_like(x)
    for row, ((height, width), tokens) in enumerate(zip(sizes, prompts, strict=True)):
        corner, text = (slice(row, row + 1), slice(height), slice(width)), (slice(row, row + 1), slice(tokens))
        qkv = layer.qkv(x[corner].clone()).unflatten(-1, (3, 1, 16)).unbind(-3)
        mask = reference.neighborhood_mask((height, width), 3)
        out, _ = reference.masked_attention(*qkv, mask, None, keys[text], values[text], None, hidden[corner])
        expected[corner] = layer.proj(out.flatten(-2))
        x[row, height:] = x[row, :, width:] = torch.nan
    actual = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(
        x,
        key_padding_mask=hidden,
        grid_sizes=torch.tensor(sizes, device=device),
        additional_keys=keys,
        additional_values=values,
        additional_padding_mask=torch.arange(3, device=device) >= torch.tensor(prompts, device=device)[:, None],
    )
    results = [(out, torch.autograd.grad(out, list(layer.parameters()), grad)) for out in (actual, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [-1, 6])
def test_a_layer_does_not_hide_the_nan_of_a_bad_size(kernel, triton_device, size):
    layer = kernel.NeighborhoodAttention1D(16, 1, 3).to(triton_device)
    out = layer(torch.randn(1, 5, 16, device=triton_device), grid_sizes=torch.tensor([[size]], device=triton_device))
    assert out.isnan().all()


def test_options_that_an_old_layer_cannot_honour(kernel):
    x, sizes, mask = torch.zeros(1, 4, 8), torch.tensor([[3]]), torch.zeros(1, 4, dtype=torch.bool)
    dropping = kernel.NeighborhoodAttention1D(8, 2, 3, rel_pos_bias=False, attn_drop=0.1)
    with pytest.raises(NotImplementedError, match=r"attn_drop .* key_padding_mask"):
        dropping(x, key_padding_mask=mask)
    dropping.eval()(x, key_padding_mask=mask)
    padding = kernel.NeighborhoodAttention1D(8, 2, 5, bias=False)
    for name, option in (("grid_sizes", sizes), ("key_padding_mask", mask)):
        with pytest.raises(NotImplementedError, match=f"bias= pads .* {name}"):
            padding(x, **{name: option})
    with pytest.raises(ValueError, match="grid_sizes must have shape"):
        dropping(x, grid_sizes=sizes[0])


def test_bad_layers(kernel):
    with pytest.raises(ValueError, match=r"num_heads .* got 3 and 8"):
        kernel.NeighborhoodAttention1D(8, 3, 3)
    with pytest.raises(ValueError, match="kernel_size"):
        kernel.NeighborhoodAttention2D(8, 2, (3, 3, 3))
    layer = kernel.NeighborhoodAttention2D(8, 2, 3)
    for shape in ((1, 6, 8), (1, 6, 6, 9)):
        with pytest.raises(ValueError, match="x must have shape"):
            layer(torch.zeros(shape))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 8}, TypeError, "dim is the old name of embed_dim"),
        ({"embed_dim": None}, TypeError, "embed_dim, num_heads and kernel_size are required"),
        ({"bias": True, "rel_pos_bias": False}, ValueError, "bias and rel_pos_bias"),
        ({"rel_pos_bias": "yes"}, ValueError, "rel_pos_bias must be a bool"),
        *(({"attn_drop": rate}, ValueError, "attn_drop must be") for rate in (-0.1, 1.5, "0.1", True, torch.nan)),
        ({"attn_drop": 0.1, "stride": 2}, ValueError, "attn_drop .* stride 2"),
        ({"attn_drop": 0.1, "kernel_size": (3, 4)}, ValueError, "attn_drop .* axis 1 has kernel_size 4"),
    ],
    ids=str,
)
def test_bad_legacy_keywords(kernel, options, error, message):
    with pytest.raises(error, match=message):
        kernel.NeighborhoodAttention2D(**{"embed_dim": 8, "num_heads": 2, "kernel_size": 3} | options)


def old_checkpoint(*table):
    shapes = {"qkv.weight": (72, 24), "qkv.bias": (72,), "proj.weight": (24, 24), "proj.bias": (24,)}
    state = {name: torch.randn(shape) / 5 for name, shape in shapes.items()}
    return {"rpb": torch.randn(table), **state} if table else state


@pytest.mark.kernels_ci
@pytest.mark.parametrize(
    ("grid", "options"),
    [((13,), {"bias": True}), ((6, 7), {"rel_pos_bias": True}), ((6, 6, 7), {"rel_pos_bias": True, "attn_drop": 0})],
    ids=str,
)
def test_an_old_checkpoint_loads_with_its_bias(kernel, device, grid, options):
    layer = getattr(kernel, f"NeighborhoodAttention{len(grid)}D")(24, 2, 3, dilation=2, **options)
    state = old_checkpoint(2, *[5] * len(grid))
    assert list(layer.state_dict()) == list(state) and "rel_pos_bias=True" in repr(layer) and layer.rpb.any()
    layer.load_state_dict(state)
    assert_same_bits(layer.state_dict(), state)
    assert_as_plain(layer.to(device), torch.randn(1, *grid, 24, device=device), 3, dilation=2)


def oneformers_layer(kernel, **added):
    return kernel.NeighborhoodAttention2D(
        24,
        kernel_size=3,
        dilation=None,
        num_heads=2,
        qkv_bias=True,
        qk_scale=None,
        attn_drop=0.0,
        proj_drop=0.0,
        **added,
    )


def test_oneformers_call_asks_for_rel_pos_bias(kernel):
    with pytest.raises(TypeError, match="a call with attn_drop must also pass rel_pos_bias="):
        oneformers_layer(kernel)


def test_oneformers_call_pads_with_bias(kernel, device):
    layer = oneformers_layer(kernel, bias=True)
    layer.load_state_dict(old_checkpoint(2, 5, 5))
    assert_as_plain(layer.to(device), torch.randn(2, 2, 5, 24, device=device), 3, padded=(3, 5))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("added", [{"rel_pos_bias": True}, {"bias": True}], ids=str)
def test_a_format_1_checkpoint_loads_whole(kernel, added, assign):
    """A state dict records its format as each module's version. Format 1 may hold a bias that no keyword asked for."""
    saved = OrderedDict(old_checkpoint(2, 5, 5))
    saved._metadata = {name: {"version": 1} for name in ("", "qkv", "proj", "proj_drop", "attn_drop")}
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)

    with torch.device("meta" if assign else "cpu"):
        layer = oneformers_layer(kernel, **added)
    layer.load_state_dict(torch.load(file), strict=True, assign=assign)
    assert_same_bits(layer.state_dict(), saved)
    # An optimizer's saved state finds the parameters by their order.
    assert [name for name, _ in layer.named_parameters()] == list(saved)
    assert_as_plain(layer, torch.randn(1, 4, 5, 24), 3)


def test_a_pickled_module_keeps_a_bias_that_no_keyword_asked_for(kernel):
    """Unpickling does not run the constructor, so these attributes are all that such a module has."""
    layer = kernel.NeighborhoodAttention2D(24, 2, 3)
    layer.rpb = torch.nn.Parameter(torch.randn(2, 5, 5))
    layer.attn_drop = torch.nn.Dropout(0.0)
    vars(layer).update(_legacy=True, _bias_is_a_guess=True, window_size=(3, 3))
    loaded = pickle.loads(pickle.dumps(layer))
    assert_same_bits(loaded.state_dict(), layer.state_dict())
    assert_as_plain(loaded, torch.randn(1, 2, 5, 24), 3, padded=(3, 5))


@pytest.mark.parametrize(
    "options",
    [
        {"dim": 8},
        {"embed_dim": 8, "attn_drop": 0.0},
        {"embed_dim": 8, "kernel_size_d": 5},
        {"embed_dim": 8, "dilation_d": 2},
    ],
    ids=str,
)
def test_an_old_call_that_leaves_the_bias_open_raises(kernel, options):
    with pytest.raises(TypeError, match="must also pass rel_pos_bias="):
        kernel.NeighborhoodAttention3D(num_heads=2, kernel_size=3, **options)


@pytest.mark.parametrize(
    ("options", "has_bias", "pads"),
    [
        ({"embed_dim": 8}, False, False),
        ({"embed_dim": 8, "bias": True}, True, True),
        ({"dim": 8, "bias": False}, False, True),
        ({"dim": 8, "rel_pos_bias": True}, True, False),
        ({"dim": 8, "rel_pos_bias": False}, False, False),
        ({"dim": 8, "is_causal": True}, False, False),
        ({"dim": 8, "stride": 2}, False, False),
        ({"dim": 8, "kernel_size": 4}, False, False),
        ({"dim": 8, "kernel_size": (3, 3)}, False, False),
    ],
    ids=str,
)
def test_a_bias_and_padding_come_only_from_their_keywords(kernel, options, has_bias, pads):
    layer = kernel.NeighborhoodAttention2D(**{"num_heads": 2, "kernel_size": 3, "dilation": 2} | options)
    assert ("rpb" in layer.state_dict()) == has_bias
    short = torch.randn(1, 9, 4, 8)
    if pads:
        assert_as_plain(layer, short, 3, dilation=2, padded=(9, 6))
    else:
        with pytest.raises(ValueError, match="must fit in the grid"):
            layer(short)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"rel_pos_bias": False}, {"rel_pos_bias": True}], ids=str)
def test_a_bias_without_a_place_is_never_dropped(kernel, options, strict):
    def model(layer):
        return torch.nn.ModuleDict({"blocks": torch.nn.Sequential(layer)})

    state = {f"blocks.0.{name}": x for name, x in old_checkpoint(2, 5, 9).items()}
    with pytest.raises(RuntimeError, match=r"blocks\.0\.rpb") as caught:
        model(kernel.NeighborhoodAttention2D(24, 2, 3, **options)).load_state_dict(state, strict=strict)
    advice = re.search(r"NeighborhoodAttention2D\(.*rel_pos_bias=True\)", str(caught.value))[0]
    model(eval(advice.replace("...", "1"), vars(kernel).copy())).load_state_dict(state)


def test_a_bias_that_fits_no_window(kernel):
    with pytest.raises(RuntimeError, match=r"rpb must have shape .* got \[2, 4\]"):
        kernel.NeighborhoodAttention1D(24, 2, 3).load_state_dict(old_checkpoint(2, 4), strict=False)


def test_a_checkpoint_without_a_bias_needs_a_module_without_one(kernel):
    state = old_checkpoint()
    oneformers_layer(kernel, rel_pos_bias=False).load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"Missing .*rpb"):
        oneformers_layer(kernel, rel_pos_bias=True).load_state_dict(state)


def test_the_first_axis_has_keywords_of_its_own(kernel):
    module = kernel.NeighborhoodAttention3D(24, 2, 3, dilation=2, kernel_size_d=5, dilation_d=1, bias=True)
    assert (module.kernel_size, module.dilation, module.rpb.shape) == ((5, 3, 3), (1, 2, 2), (2, 9, 5, 5))
    with pytest.raises(TypeError, match="kernel_size_d"):
        kernel.NeighborhoodAttention2D(24, 2, 3, kernel_size_d=5)


def test_a_subclass_may_use_the_legacy_attributes_names(kernel):
    module = kernel.NeighborhoodAttention1D(24, 2, 3)
    x = torch.randn(1, 9, 24)
    expected = module(x)
    module.attn_drop = torch.nn.Dropout(0.5)
    module.rpb = torch.ones(7)
    module.window_size = 7
    assert_same_bits(module(x), expected)
    with pytest.raises(ValueError, match="must fit"):
        module(x[:, :2])


def test_the_positional_argument_that_was_dilation_is_stride(kernel):
    q, k, v = random_inputs("cpu", (12,))
    rpb = torch.randn(2, 5)
    assert_same_bits(kernel.na1d(q, k, v, 3, 2, rpb=rpb), kernel.na1d(q, k, v, 3, stride=2, rpb=rpb))
    with pytest.warns(UserWarning, match="fourth positional argument, 2, is read as stride") as caught:
        layer = kernel.NeighborhoodAttention1D(24, 2, 3, 2, rel_pos_bias=True)
    assert caught[0].filename == __file__
    assert_as_plain(layer, torch.randn(1, 12, 24), 3, stride=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert kernel.NeighborhoodAttention1D(24, 2, 3, 2).stride == (2,)
        kernel.NeighborhoodAttention1D(24, 2, 3, 1, rel_pos_bias=True)
        kernel.NeighborhoodAttention1D(24, 2, 3, stride=2, rel_pos_bias=True)


@pytest.mark.parametrize(
    "arguments",
    [(24, 2, 3, 1, True), (24, 2, 3, 1, False, True), (24, 3, 2, True)],
    ids=["0.14.6's bias", "0.17's is_causal", "0.14.4's qkv_bias"],
)
def test_longer_positional_calls_of_old_releases_raise(kernel, arguments):
    with pytest.raises(ValueError, match=r"(stride|dilation) must be an int"):
        kernel.NeighborhoodAttention1D(*arguments)


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ((13,), {"is_causal": True, "rel_pos_bias": True}),
        ((6, 7), {"rel_pos_bias": False}),
        ((6, 6, 7), {"bias": True}),
    ],
    ids=str,
)
def test_attention_dropout_acts_on_the_weights_in_training(kernel, device, monkeypatch, grid, options):
    def scaled(x, p, *_):
        seen.append((x.shape, p))
        return x / (1 - p)

    layer = getattr(kernel, f"NeighborhoodAttention{len(grid)}D")(24, 2, 3, dilation=2, attn_drop=0.5, **options)
    x = torch.randn(1, *grid, 24, device=device)
    seen = []
    window = {"dilation": 2, "is_causal": "is_causal" in options}
    torch.testing.assert_close(layer.to(device).eval()(x), plain_forward(layer, x, 3, **window))
    monkeypatch.setattr(torch.nn.functional, "dropout", scaled)
    assert_as_plain(layer.train(), x, 3, weight_scale=2, **window)
    assert seen[0] == ((1, 2, *grid, 3 ** len(grid)), 0.5)


def test_attention_dropout_is_random_and_unbiased(kernel):
    layer = kernel.NeighborhoodAttention1D(8, 2, 3, attn_drop=0.25, rel_pos_bias=False)
    x = torch.randn(1, 6, 8)
    samples = layer(x.expand(4000, -1, -1))
    assert samples.std(0).min() > 0.01
    torch.testing.assert_close(samples.mean(0), layer.eval()(x)[0], rtol=0, atol=0.02)


@pytest.mark.parametrize("attn_drop", [0.0, 1.0])
def test_a_legacy_module_compiles_and_autocasts(kernel, attn_drop):
    torch._dynamo.reset()
    layer = kernel.NeighborhoodAttention2D(8, 2, 3, bias=True, attn_drop=attn_drop)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        for shape in ((1, 2, 5, 8), (1, 4, 6, 8)):
            x = torch.randn(shape)
            assert_same_bits(with_gradients(compiled, [x]), with_gradients(layer, [x]))


@pytest.mark.parametrize("options", [{}, {"bias": True}], ids=str)
def test_pickling(kernel, options):
    layer = kernel.NeighborhoodAttention1D(24, 2, 3, **options)
    file = io.BytesIO()
    if not options:  # A pickle may have no more than these.
        names = {"kernel_size", "stride", "dilation", "is_causal", "embed_dim", "num_heads", "head_dim", "scale"}
        assert vars(layer).keys() - vars(torch.nn.Module()).keys() == names
        assert list(layer._modules) == ["qkv", "proj", "proj_drop"] and not layer._parameters
    torch.save(layer, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loaded.load_state_dict(layer.state_dict())
    assert repr(loaded) == repr(layer)
    assert_as_plain(loaded, torch.randn(1, 9, 24), 3)


def test_autocast_casts_mixed_inputs(kernel, device):
    q, k, v = random_inputs(device, (6, 6))
    function = bind(kernel.na2d, 3, return_lse=True)
    expected = with_gradients(function, [x.bfloat16() for x in (q, k, v)])
    with torch.autocast(device, torch.bfloat16):
        actual = with_gradients(function, [q, k, v.bfloat16()])
    assert [x.dtype for x in actual] == [torch.bfloat16, torch.float32, torch.float32, torch.float32, torch.bfloat16]
    assert_same_bits([x.float() for x in actual], [x.float() for x in expected])


def save_everything():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_SAVE)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": save_everything}],
    ids=["reentrant", "plain", "selective"],
)
def test_activation_checkpointing(kernel, device, options):
    layer = kernel.NeighborhoodAttention2D(16, 1, 3).to(device)
    x = torch.randn(1, 6, 6, 16, device=device, requires_grad=True)
    grads = []
    for forward in (layer, lambda x: checkpoint(layer, x, **options)):
        layer.zero_grad()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            forward(x).float().square().sum().backward()
        grads.append([parameter.grad for parameter in layer.parameters()])
    assert_same_bits(*grads)
