"""The problems on which `_common.trust` compares two kernel families of latent attention."""

from __future__ import annotations

from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from ..._call.latent import LatentOptions, LatentTensors, output_shape
from ..._call.latent_formats import DEEPSEEK_V32
from ..._common import runtime
from .problem import problem_of
from .write import write_latent

ROW = DEEPSEEK_V32
OPTIONS = LatentOptions(softmax_scale=0.1, value_dim=ROW.value_dim)
# With these, there are whole and partial tiles, skipped keys, and jobs that are split.
TOKENS = 4
KEYS = 300
MULTIPROCESSORS = 3
# Each of these takes another Hopper kernel.
CODED_HEADS = 12
NARROW_HEADS = 20
WIDE_HEADS = 60


def sample(specialised: ModuleType, portable: ModuleType, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Return both families' outputs, for many heads on a 16-bit cache and for few on an FP8 one."""
    generator = torch.Generator(device).manual_seed(0)
    random = partial(torch.randn, generator=generator, dtype=torch.bfloat16, device=device)
    rows = random(KEYS, ROW.latent + ROW.rope)
    codes = torch.empty(1, KEYS, 1, ROW.width, dtype=torch.uint8, device=device)
    write_latent(codes, rows, torch.arange(KEYS, device=device))
    indices = torch.randint(-KEYS // 10, KEYS, (TOKENS, KEYS), generator=generator, dtype=torch.int32, device=device)
    small_gpu = runtime.describe(device)._replace(multiprocessors=MULTIPROCESSORS)
    pairs = []
    for heads, cache in ((WIDE_HEADS, rows), (NARROW_HEADS, codes), (CODED_HEADS, codes)):
        tensors = LatentTensors(q=random(TOKENS, heads, rows.shape[1]), cache=cache, indices=indices)
        problem = problem_of(tensors, OPTIONS)._replace(gpu=small_gpu)
        shape = output_shape(tensors, OPTIONS)
        outputs = rows.new_zeros(shape), rows.new_zeros(shape)
        for family, out in zip((specialised, portable), outputs):
            family.prepare(problem).run(tensors, out, None, None, runtime.current_stream(rows.get_device()))
        pairs.append(outputs)
    return pairs
