"""The producers' workloads, peers and floor, for `hub-kernels bench`."""

import runpy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import peers
import products
import torch
from torch import Tensor

from hub_kernels.bench import Clock, Inputs, Workload, WrongResult

# From the source, so that the build under test does not judge itself.
PACKAGE = Path(__file__).parents[1] / "torch-ext" / "blockwise_fp8_producers"
reference = SimpleNamespace(**runpy.run_path(str(PACKAGE / "_reference.py")))

MAX_SHARE_OF_CODES, MAX_SCALE_ERROR = 0.005, 1e-5

ADAPTIVE = "adaptive_norm"
# By a workload's name: the function, and how many of its tensors have rows and how many are vectors.
KINDS = {
    "quantize": ("quantize", 1, 0),
    "layer_norm": ("layer_norm", 1, 2),
    "rms_norm": ("rms_norm", 1, 1),
    "gelu_bias": ("gelu_tanh_bias", 1, 1),
    "residual_rms": ("residual_add_rms_norm", 2, 1),
    "silu_mul": ("silu_mul", 2, 0),
    ADAPTIVE: ("adaptive_layer_norm", 1, 2),
}
SINGLE_INPUT = [kind for kind, (_, inputs, _) in KINDS.items() if inputs == 1 and kind != ADAPTIVE]
LAYOUTS = {"row": "", "column": "-column", "packed_ue8m0": "-packed"}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Case:
    kind: str
    rows: int
    dim: int
    layout: str = "row"
    clocks: tuple[Clock, ...] = ("device",)
    served: bool = False
    """As in a model: each call follows a kernel that writes its first input, which is timed too."""
    dtype: str = "bf16"
    vector_dtype: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """More keywords for the producer. The peers take none, so such a case has no peers."""
    batches: int = 1
    """The samples of an adaptive norm, or the experts of a case with counts. Each has `rows` rows."""
    counts: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.batches, self.rows, self.dim) if self.counts or self.kind == ADAPTIVE else (self.rows, self.dim)

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def name(self) -> str:
        kind = self.kind + "_counted" * bool(self.counts)
        return f"{kind}-{self.size}{LAYOUTS[self.layout]}{'-served' * self.served}"


def routed(kind: str, experts: int, rows: int, dim: int, usual: range) -> Case:
    """One expert is full, and the others have counts from all over the range `usual`."""
    counts = [usual[expert * len(usual) // experts] for expert in range(experts)]
    counts[experts // 2] = rows
    return Case(kind, rows, dim, batches=experts, counts=tuple(counts))


def batched_cases(suite: str) -> Iterator[Case]:
    cases = [
        Case(ADAPTIVE, 4096, 7168, batches=4),
        routed("quantize", 32, 128, 7168, range(8, 51)),
        replace(routed("silu_mul", 32, 128, 2048, range(8, 51)), clocks=("device", "call")),
    ]
    if suite != "full":
        yield from cases
        return
    cases += [
        Case(ADAPTIVE, 51, 4096, clocks=("device", "call")),
        Case(ADAPTIVE, 4608, 3072, batches=2),
        routed("silu_mul", 256, 512, 2048, range(17)),  # nearly empty
        *(routed(kind, 8, 2048, 7168, range(1024, 2049)) for kind in ("quantize", "silu_mul")),  # mostly full
    ]
    yield from (replace(case, layout=layout) for case in cases for layout in LAYOUTS)


def gpu_cases(suite: str) -> Iterator[Case]:
    for kind in (kind for kind in KINDS if kind != ADAPTIVE):
        more = [(1, 4096), (277, 9216), (1024, 1152)] if suite == "full" and kind in SINGLE_INPUT else []
        for rows, dim in sorted([(51, 4096), (16384, 7168), *more]):
            clocks: tuple[Clock, ...] = ("device", "call") if rows == 51 else ("device",)
            for layout in LAYOUTS if suite == "full" else ["row"]:
                yield Case(kind, rows, dim, layout, clocks)
        if suite == "full":
            yield Case(kind, 51, 4096, served=True)
    yield from batched_cases(suite)


def workloads(kernel: ModuleType, device: torch.device, suite: str) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    small = [Case(kind, 51, 1152) for kind in KINDS]
    small += [replace(small[2], layout=layout) for layout in LAYOUTS if layout != "row" and suite == "full"]
    small.append(routed("silu_mul", 4, 16, 1152, range(9)))
    for case in gpu_cases(suite) if on_gpu else small:
        yield workload(case, kernel, device, compiled_peer=on_gpu and suite == "full")
    yield from products.workloads(kernel, device, suite)


def workload(case: Case, kernel: ModuleType, device: torch.device, compiled_peer: bool = False) -> Workload:
    """A set of inputs is the op's tensors, its buffers by name, and the floor's source and target."""
    (op, inputs, vectors), layout = KINDS[case.kind], case.layout
    produce = getattr(kernel, f"{op}_fp8_block128_bf16")
    if case.options:
        produce = partial(produce, **case.options)
    if case.counts:
        produce = partial(produce, counts=torch.tensor(case.counts, device=device, dtype=torch.int32))
    dtype, vector_dtype = DTYPES[case.dtype], DTYPES[case.vector_dtype or case.dtype]
    has_sum, groups = case.kind == "residual_rms", case.dim // 128
    row_bytes = (2 * inputs + 1 + 2 * has_sum) * case.dim + (groups if layout == "packed_ue8m0" else 4 * groups)
    rows = sum(case.counts) if case.counts else case.batches * case.rows
    moved = rows * row_bytes + vector_dtype.itemsize * vectors * case.batches * case.dim

    def make_vectors() -> Inputs:
        if case.kind == ADAPTIVE:  # A diffusion transformer's block cuts six modulations from one projection.
            return torch.randn(case.batches, 6 * case.dim, device=device, dtype=vector_dtype).chunk(6, 1)[:vectors]
        return tuple(torch.randn(case.dim, device=device, dtype=vector_dtype) for _ in range(vectors))

    def make_set() -> Inputs:
        tensors = (*(torch.randn(case.shape, device=device, dtype=dtype) for _ in range(inputs)), *make_vectors())
        results = produce(*tensors, scale_layout=layout)
        buffers = dict(zip(("scale", "output", "residual_out"), reversed(results), strict=False))
        source = torch.empty(moved // 8, device=device, dtype=torch.int32).random_()
        return tensors, buffers, (source, torch.empty_like(source))

    def run(tensors: Inputs, buffers: dict[str, Tensor], _: Inputs) -> Any:
        if has_sum:
            return produce(*tensors, **buffers, scale_layout=layout)
        return produce(*tensors, output=buffers["output"], scale=buffers["scale"], scale_layout=layout)

    def floor(tensors: Inputs, buffers: dict[str, Tensor], words: Inputs) -> None:
        torch.add(words[0], 1, out=words[1])

    def in_context(function: Callable[..., Any]) -> Callable[..., Any]:
        return (lambda tensors, *rest: function((tensors[0] * 1, *tensors[1:]), *rest)) if case.served else function

    def as_peer(peer: peers.Producer) -> Callable[..., Any]:
        return in_context(lambda tensors, buffers, words: peer(*tensors))

    rivals = {"eager": as_peer(peers.eager(op, layout))}
    if compiled_peer:
        rivals["torch.compile"] = as_peer(peers.compiled(op, layout))
    return Workload(
        name=case.name,
        shape=f"{case.size} {case.dtype} {layout}",
        inputs=lambda count: [make_set() for _ in range(count)],
        run=in_context(run),
        judge=partial(_judge, case, op == "quantize"),
        peer_judge=partial(_judge, case, False),
        bytes=moved,
        clocks=case.clocks,
        peers={} if case.options else rivals,
        floor=in_context(floor),
    )


def _rows_that_count(case: Case, x: Tensor) -> Tensor:
    if not case.counts:
        return x.flatten(0, -2)
    experts = x.reshape(case.batches, case.rows, -1)
    return torch.cat([expert[:count] for expert, count in zip(experts, case.counts, strict=True)])


def _judge(case: Case, exact: bool, tensors: Inputs, buffers: dict[str, Tensor], _: Inputs) -> Callable[[Any], float]:
    """The error is the share of codes that differ from the reference's."""
    op, packed = KINDS[case.kind][0], case.layout == "packed_ue8m0"
    wanted_codes, wanted_scales = reference.quantize(
        _rows_that_count(case, reference.values(op, *tensors, **case.options)), packed
    )
    near_ties = _rows_that_count(case, reference.near_ties(op, tensors[0], **case.options))
    # Rounding a peak the other way moves it by a whole step of the input's type, and it may be rounded twice.
    scale_error = 2 * torch.finfo(tensors[0].dtype).eps if case.options.get("round_intermediate") else MAX_SCALE_ERROR

    def error(results: Any) -> float:
        *total, codes, scales = results
        codes, scales = (_rows_that_count(case, result) for result in (codes, scales))
        if total and not torch.equal(total[0], tensors[0] + tensors[1]):
            raise WrongResult("the residual is not the sum")
        # A peak within rounding of 448 times a power of two may get either scale, unless the op is exact.
        if packed:
            words = (
                reference.pack_ue8m0(wanted_scales).view(torch.uint8),
                scales.flatten().clone().view(torch.uint8).view(len(scales), -1),
            )
            off = (words[0] != words[1])[:, : wanted_scales.shape[1]]
        else:
            off = ~((scales - wanted_scales).abs() <= (0 if exact else scale_error) * wanted_scales)
        if off.float().mean() > (MAX_SCALE_ERROR if packed and not exact else 0):
            raise WrongResult(f"{off.sum().item()} scales are wrong")
        steps = reference.steps_apart(codes, wanted_codes).unflatten(-1, (-1, 128)).masked_fill_(off[..., None], 0)
        share, worst = (
            steps.count_nonzero().item() / steps.numel(),
            steps.flatten(-2).masked_fill(near_ties, 0).max().item(),
        )
        if worst > 1 or share > (0 if exact else MAX_SHARE_OF_CODES):
            raise WrongResult(f"{share:.2%} of the codes differ, by up to {worst} steps")
        for buffer in buffers.values():
            buffer.fill_(0)  # so that a later run cannot pass on what this one wrote
        return share

    return error
