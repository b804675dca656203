"""The problems on which `_common.trust` compares the Hopper kernel with the portable one."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from .._common import runtime
from .._layouts import GROUP
from .._operands import Grouping, Operands
from .problem import call_of, problem_of

ROWS = 300
COLUMNS = 584
GROUPS = 5
OFFSETS = (70, 70, 290)
# With so few, each block goes round its slots, and on from one work item to the next.
MULTIPROCESSORS = 2


def sample(specialised: ModuleType, portable: ModuleType, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Return a dense result and one for experts, each from the Hopper kernel and from the portable one."""
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)

    codes = random(ROWS, GROUPS * GROUP).to(torch.float8_e4m3fn)
    scales = random(ROWS, GROUPS).exp()
    weight_codes = random(len(OFFSETS), COLUMNS, GROUPS * GROUP).to(torch.float8_e4m3fn)
    weight_scales = random(len(OFFSETS), -(-COLUMNS // GROUP), GROUPS).exp()
    products = {
        Grouping.DENSE: Operands(codes, scales, weight_codes[0], weight_scales[0], random(COLUMNS)),
        Grouping.OFFSETS: Operands(codes, scales, weight_codes, weight_scales, torch.tensor(OFFSETS, device=device)),
    }
    stream = runtime.current_stream(codes.get_device())
    pairs = []
    for grouping, operands in products.items():
        call = call_of(operands, problem_of(operands, grouping, torch.bfloat16))
        call = call._replace(gpu=call.gpu._replace(multiprocessors=MULTIPROCESSORS))
        pairs.append((specialised.accept(call).run(*operands, stream), portable.prepare(call).run(*operands, stream)))
    return pairs
