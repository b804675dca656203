"""The samples that decide whether an untested Triton may run the Gluon kernels of latent and sparse attention.

The tested Triton never runs them by itself.
"""

from types import SimpleNamespace

import pytest
import torch
from common.loading import internal, pass_first_use

FEATURES = pytest.mark.parametrize("feature", ["latent", "sparse_gradients", "top_keys"])


@FEATURES
def test_a_sample_gives_results_in_the_interpreter(kernel, interpreter, feature):
    """The portable family stands in for the Hopper one, which has no interpreter."""
    sample = internal(kernel, f"_gpu.{feature}.choose")._SAMPLE
    hopper, portable = (internal(kernel, f"_gpu.{feature}.{family}") for family in ("hopper", "portable"))
    assert sample.args == (hopper, portable)
    pairs = sample.func(
        SimpleNamespace(prepare=portable.prepare, accept=portable.prepare), portable, torch.device("cpu")
    )
    assert pairs and all(expected.norm() > 0 and torch.equal(result, expected) for result, expected in pairs)


@pytest.mark.gpu
@FEATURES
def test_a_sample_passes_on_hopper(kernel, monkeypatch, feature):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    for name, value in {"_verdict": None, "_passed": set()}.items():
        monkeypatch.setattr(internal(kernel, "_common.trust"), name, value)
    pass_first_use(kernel, f"_gpu.{feature}.choose")
