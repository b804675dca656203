"""Judging the results of `precision="fp8"`, and reading its codes."""

import math
from dataclasses import replace

import pytest
import torch

from .loading import internal

# Both are relative. Normal inputs give about 0.035, and 0.06 in the worst row.
MAX_ERROR = 0.045
MAX_ROW_ERROR = 0.12

ON_CPU_AND_HOPPER = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def skip_unless_served(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def error_of(out, expected):
    return ((out.double() - expected).norm() / expected.norm().clamp_min(1e-300)).item()


def assert_near(result, expected):
    """Both are an output and its lse. A row without keys must be exact."""
    (out, lse), (expected_out, expected_lse) = result, expected
    assert out.shape == expected_out.shape
    assert error_of(out, expected_out) <= MAX_ERROR
    assert ((out - expected_out).norm(dim=-1) <= MAX_ROW_ERROR * expected_out.norm(dim=-1)).all()
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=0.08)


def keep_codes(kernel, patch, attention):
    """Run only the launches before the kernel `attention`. Return a list that gets each call's buffers."""
    launcher = internal(kernel, "_common.launcher").Launcher
    run = launcher._run_through_triton
    kept = []

    def run_or_keep(self, *arguments, **values):
        if self._kernel.__name__ == attention:
            kept.append(values["buffers"])
            return
        if hasattr(self.config, "dependent_launch"):  # The interpreter lacks it.
            self.config = replace(self.config, dependent_launch=False)
        run(self, *arguments, **values)

    patch(launcher, "_run_through_triton", run_or_keep)
    patch(internal(kernel, "_common.trust"), "_verdict", True)
    return kept


def decoded(buffers):
    """Return the queries by rows, and the keys and values as `[tiles, 128, dim]`. The first two multiply to scores."""
    tiles = len(buffers.of_tiles)
    rows = len(buffers.q)
    q = torch.cat([buffers.q * buffers.of_queries[:rows, None], buffers.shifts[:rows, None]], 1) * math.log(2)
    k_scales = buffers.of_keys[:, 0, :, None]
    k = torch.cat([buffers.k.view(tiles, 128, -1) * k_scales.abs(), k_scales > 0], 2)
    # Of every 16 keys, number `8 * a + 2 * thread + b` lies at `4 * thread + 2 * a + b`.
    v = buffers.v.float().view(tiles, -1, 8, 4, 2, 2).permute(0, 2, 4, 3, 5, 1).reshape(tiles, 128, -1)
    return q, k, v * buffers.of_keys[:, 1, :, None]
