"""Each way to name the kernel in transformers gets hydra's own functions, or says what to write instead."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from common.loading import internal, variant_under_test
from tiny_models import assert_close, generate, tiny_model, tiny_prompts, transformers
from tiny_models import repo as repo

LOADED_FIRST = """
import sys
sys.path.insert(0, sys.argv[1])
from common import loading
kernel = loading.load_build()
assert kernel.flash_attn_varlen_func and "flash_attn_varlen_func" in dir(kernel)
assert "transformers" not in sys.modules
from tiny_models import *
eager, ours = twins("llama", "first/hydra", "cpu")
inputs = tiny_prompts("cpu", (0,))
assert_close(generate(ours, inputs, cache_implementation="static"), generate(eager, inputs))
"""


@pytest.fixture
def local(repo, monkeypatch):
    """Makes the build under test known by a repo's name."""
    return lambda name: monkeypatch.setenv("LOCAL_KERNELS", f"{name}={variant_under_test()}")


def assert_sees_masks(model):
    """transformers' own wrapper gets a static cache wrong."""
    inputs = tiny_prompts("cpu", (0,))
    expected = generate(tiny_model("llama", "eager", "cpu"), inputs)
    assert_close(generate(model, inputs, cache_implementation="static"), expected)


@pytest.mark.filterwarnings("ignore:.*prefix is no longer needed")
@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("form", ["{}", "{}@v1", "{}:hydra", "{}@v1:hydra", "paged|{}"])
def test_a_name_that_is_safe(local, form, later):
    fresh = f"owner{len(form)}-{later}/hydra"  # No other test has registered it.
    local(fresh)
    model = tiny_model("llama", "sdpa" if later else form.format(fresh), "cpu")
    if later:
        model.set_attn_implementation(form.format(fresh), allow_all_kernels=True)
    assert fresh in model.config._attn_implementation
    assert_sees_masks(model)


def test_a_name_that_is_written_into_the_config(repo):
    model = tiny_model("llama", repo, "cpu")
    model.config._attn_implementation = f"paged|{repo}"
    assert_sees_masks(model)


@pytest.mark.parametrize("part", ["text_config", "vision_config"])
@torch.no_grad()
def test_a_name_for_one_part_of_a_model(local, part):
    local(name := f"{part}/hydra")
    options = {"auto": "AutoModelForImageTextToText", "image_token_index": 95}
    eager, ours = (tiny_model("llava", attention, "cpu", **options) for attention in ("eager", {part: name}))
    assert getattr(ours.config, part)._attn_implementation == name
    inputs = tiny_prompts("cpu", (0,)) | {"pixel_values": torch.randn(1, 3, 32, 32)}
    inputs["input_ids"][:, 4:20] = 95
    assert_close(generate(ours, inputs, cache_implementation="static"), generate(eager, inputs))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("owner/hydra:flash_attn_varlen_func", 'write attn_implementation="owner/hydra"'),
        ("owner/hydra@flash", 'write attn_implementation="owner/hydra@COMMIT"'),
        ("flashy/hydra", "LOCAL_KERNELS=local/hydra=FOLDER"),
    ],
)
def test_a_name_with_flash_is_refused(local, name, advice):
    local(name.partition("/")[0] + "/hydra")
    for _ in range(2):
        with pytest.raises(ValueError, match=advice):
            tiny_model("llama", name, "cpu")
    assert name not in transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS


def test_a_loader_that_hydra_does_not_know_is_refused(kernel, monkeypatch):
    monkeypatch.setattr(internal(kernel, "_transformers.registry"), "_names", set())
    with pytest.raises(RuntimeError, match="loads kernels in a way that hydra does not know"):
        exec("hasattr(kernel, 'flash_attn_varlen_func')", {"__name__": "transformers.future", "kernel": kernel})


def test_hydra_can_be_loaded_first_and_does_not_import_transformers(local):
    local("first/hydra")
    subprocess.run([sys.executable, "-B", "-c", LOADED_FIRST, Path(__file__).parent], check=True)
