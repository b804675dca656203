"""The public class. It checks arguments, guards the capacity, and puts appending and attending in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._api.attention import hydra
from .._call.checks import check_shape
from .._call.scalars import count, flag, number, positive
from .._common.torch_state import is_traced
from . import checks, cpu, history
from .attention import Attention
from .state import NO_LIMIT, Shape

Method = TypeVar("Method", bound=Callable[..., Any])


def _on_its_device(method: Method) -> Method:
    """Make a method run on the cache's device, and keep it out of traced graphs, which would miss its launches."""

    @wraps(method)
    def run(self: ResidentCache, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(run)(self, *args, **kwargs)
        if is_traced():
            raise NotImplementedError("a ResidentCache cannot be traced: capture it in a CUDA graph instead")
        if self.device.index is None or self.device.index == torch.cuda.current_device():
            return method(self, *args, **kwargs)
        with torch.cuda.device(self.device):
            return method(self, *args, **kwargs)

    return cast(Method, run)


class ResidentCache:
    """A KV cache whose attention reads at most `budget` tokens for each KV head, however long the context.

    Those are the first tokens, the recent ones, and the older pages to which a 2-bit copy of the keys gives most of the
    query's attention. Attention is exact over them, so the result is approximate once a row outgrows the budget.

    Args:
        max_tokens: The most tokens of a row. It may be None for a ring.
        budget: At least `sink_tokens + recent_tokens`. With exactly that, the cache is a ring that keeps nothing older.
        sink_tokens: The first tokens, which are always read.
        recent_tokens: The last tokens, which are always read. They include the query's own.
        page_size: Tokens that are chosen together: a power of two from 4 to 256.
        offload: Keep the pages in pinned host memory, and on the GPU only the index and twice the budget.
        device: The current GPU by default, or the CPU if there is none.
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        max_tokens: int | None,
        *,
        budget: int,
        sink_tokens: int = 16,
        recent_tokens: int = 128,
        page_size: int = 16,
        offload: bool = False,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
    ) -> None:
        self._shape = Shape(
            batch=checks.check_size("batch", batch, 0),
            kv_heads=checks.check_size("kv_heads", kv_heads, 1),
            head_dim=checks.check_head_dim(head_dim),
            **checks.check_budget(max_tokens, budget, sink_tokens, recent_tokens, page_size)._asdict(),
        )
        self.dtype = checks.check_dtype(dtype)
        self.device = checks.check_device(device)
        self._offload = flag("offload", offload)
        self._allocate()

    def _allocate(self) -> None:
        with torch.inference_mode(False):  # The tensors must be writable outside inference mode too.
            self._store = backend(self.device).Store(self._shape, self.dtype, self.device, self._offload)
        state = self._store.state
        self._state = state
        self._checks = checks.TensorChecks(self._shape, state.keys)
        self._attention = Attention(self._shape, self._store)
        self._length_bound = 0  # No row is longer, unless a graph has appended.
        self._appended = 0  # This counts the tokens that all calls have brought, with their padding.
        self._appended_in_graph = False

    @property
    def lengths(self) -> Tensor:
        """The number of tokens appended to each row, as int64 `[B]` on the device. Do not write to it."""
        return self._state.lengths

    @property
    def overflowed(self) -> Tensor:
        """Which rows lacked room in a graph's replay, as bool `[B]` on the device. They get NaN until a reset."""
        return self._state.overflowed[:, 0]

    @_on_its_device
    def append(self, k: Tensor, v: Tensor, lengths: Tensor | None = None) -> None:
        """Add tokens to the end of each row.

        Args:
            k: `[B, Hkv, T, D]`, already rotated.
            v: Shaped like `k`.
            lengths: `[B]` integers on the device: how many of each row's first tokens are real, clamped to `0..T`.

        Raises:
            ValueError: If a row would exceed `max_tokens`. No row changes then.
        """
        tokens = self._checks.count_tokens(lengths, k=k, v=v)
        self._check_room(tokens, lengths)
        self._append(k, v, lengths)

    @_on_its_device
    def attend(
        self, q: Tensor, *, scale: float | None = None, softcap: float | None = None, return_lse: bool = False
    ) -> Any:
        """Attend from each row's newest tokens, `[B, H, Tq, D]`, within the budget. The options are `hydra`'s.

        Several queries share one choice of pages, and each sees it up to its own position. They must all be among the
        recent tokens, unless the budget still covers everything.
        """
        shape = self._shape
        tokens = self._checks.count_tokens(q=q)
        options = self._options(scale, softcap, return_lse)
        if tokens > shape.recent_tokens and self._longest(exact=True) > shape.budget:
            raise ValueError(
                f"q must have at most recent_tokens = {shape.recent_tokens} tokens, got {tokens}: use step()"
            )
        return self._attention.attend(q, **options)

    @_on_its_device
    def step(
        self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, softcap: float | None = None
    ) -> Tensor:
        """Append and attend as if token by token, so each query has the whole budget, however a text is cut up.

        Past the budget that is also how it runs, except in a ring. `prefill` is much faster for a prompt.
        A step that fails, for lack of memory say, leaves the cache as it was.
        """
        shape = self._shape
        tokens = self._checks.count_tokens(q=q, k=k, v=v)
        options = self._options(scale, softcap, False)
        self._check_room(tokens, None)
        if shape.ring and tokens > 1:
            return self._prefill(q, k, v, new_lengths=None, window=shape.window, options=options)
        before = self._appended
        try:
            return self._step(q, k, v, options)
        except BaseException:
            self._take_back(self._appended - before, k)
            raise

    def _step(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        shape = self._shape
        tokens = q.shape[2]
        if tokens <= 1:
            self._append(k, v, None)
            return self._attention.attend(q, **options)
        new_lengths = None
        if self._capturing():  # A row takes the whole chunk or none of it.
            fits = self.lengths <= shape.max_tokens - tokens
            self._state.overflowed.logical_or_(~fits[:, None])
            new_lengths = fits * tokens
        # The tokens that still fit in the budget see all keys, so one dense call serves them.
        dense = tokens if shape.budget >= shape.max_tokens else min(max(shape.budget - self._longest(), 0), tokens)
        outs = []
        if dense:
            dense_q, dense_k, dense_v = (x[:, :, :dense] for x in (q, k, v))
            outs.append(self._prefill(dense_q, dense_k, dense_v, new_lengths=new_lengths, window=None, options=options))
        for token in range(dense, tokens):
            self._append(k.narrow(2, token, 1), v.narrow(2, token, 1), new_lengths)
            outs.append(self._attention.attend(q.narrow(2, token, 1), **options))
        return outs[0] if len(outs) == 1 else torch.cat(outs, 2)

    @_on_its_device
    def prefill(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Tensor | None = None,
        *,
        sliding_window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Append a prompt, and attend causally to it and to all that the cache holds, whatever the budget.

        `lengths` is `append`'s, and padding gets zeros. The options are `hydra`'s, and the sink tokens stay visible.
        Unless the cache is empty, this takes a temporary copy of its tokens on the GPU.
        """
        tokens = self._checks.count_tokens(lengths, q=q, k=k, v=v)
        window = None if sliding_window is None else count("sliding_window", sliding_window, 1)
        options = self._options(scale, softcap, return_lse)
        self._check_room(tokens, lengths)
        return self._prefill(q, k, v, new_lengths=lengths, window=window, options=options)

    @_on_its_device
    def reset(self, rows: Tensor | Sequence[int] | int | None = None) -> None:
        """Empty all rows, or those given by number, or by a bool mask `[B]`. A graph can read a mask on the device."""
        counters = (self.lengths[:, None], self._state.overflowed)
        if isinstance(rows, Tensor) and rows.dtype is torch.bool:
            check_shape("rows", rows, (torch.bool,), (self._shape.batch,), "one value per batch row")
            for x in counters:
                x.masked_fill_(rows.to(self.device)[:, None], 0)
            return
        chosen = set(range(self._shape.batch) if rows is None else checks.check_rows(rows, self._shape.batch))
        every = len(chosen) == self._shape.batch
        for row in [slice(None)] if every else chosen:
            for x in counters:
                x[row].zero_()
        if every and not self._capturing():
            self._length_bound = 0

    def tokens_read(self) -> Tensor:
        """Return the positions that `attend` or a one-token `step` just read: int64 `[B, Hkv, N]`, rising, then -1s."""
        return history.tokens_read(self._shape, self._state)

    def __deepcopy__(self, memo: dict[int, Any]) -> ResidentCache:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        copy._allocate()
        for target, source in zip(tree_leaves(copy._state), tree_leaves(self._state)):
            if source is not None:
                target.copy_(source)
        copy._length_bound = self._longest()
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ResidentCache cannot be pickled or shared, only copied with copy.deepcopy")

    def _options(self, scale: float | None, softcap: float | None, return_lse: bool) -> dict[str, Any]:
        return {
            "scale": self._shape.head_dim**-0.5 if scale is None else number("scale", scale),
            "softcap": positive("softcap", softcap, 0.0) or None,
            "return_lse": flag("return_lse", return_lse),
        }

    def _capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _longest(self, exact: bool = False) -> int:
        """Return a bound on the rows' lengths that holds whenever the work that is being queued runs."""
        if self._capturing():
            return self._shape.max_tokens
        if exact or self._appended_in_graph:
            self._length_bound = max(self.lengths.tolist(), default=0)
        return self._length_bound

    def _check_room(self, tokens: int, new_lengths: Tensor | None) -> None:
        """Raise if a row would overflow. The lengths are read back only if the host cannot tell that there is room."""
        limit = self._shape.max_tokens
        if self._capturing() or limit == NO_LIMIT or self._longest() + tokens <= limit:
            return
        self._longest(exact=True)
        new = [tokens] * self._shape.batch if new_lengths is None else new_lengths.long().clamp(0, tokens).tolist()
        for row, (length, more) in enumerate(zip(self.lengths.tolist(), new)):
            if length + more > limit:
                raise ValueError(f"k adds {more} tokens to the {length} of row {row}, but max_tokens is {limit}")

    def _append(self, k: Tensor, v: Tensor, new_lengths: Tensor | None) -> None:
        if k.numel():
            if new_lengths is not None:
                new_lengths = new_lengths.resolve_neg()
            self._store.append(k.resolve_neg(), v.resolve_neg(), new_lengths)
            self._length_bound += k.shape[2]
            self._appended += k.shape[2]
            self._appended_in_graph |= self._capturing()

    def _take_back(self, tokens: int, k: Tensor) -> None:
        """Undo a step's appends, without taking memory. In a ring that is one token, whose slot was another's."""
        if not tokens or self._capturing():  # A failed capture never runs.
            return
        lengths = self.lengths
        evicted = self._state.evicted
        lengths.sub_(tokens)
        if evicted is None:  # Appending nothing brings what the store derives from the lengths up to date.
            self._store.append(k[:, :, :0], k[:, :, :0], None)
        else:  # Appending the evicted token writes it back into its slot, but counts it as one more.
            self._store.append(evicted[:, :, :1], evicted[:, :, 1:], None)
            lengths.sub_(1)

    def _prefill(
        self, q: Tensor, k: Tensor, v: Tensor, new_lengths: Tensor | None, window: int | None, options: dict[str, Any]
    ) -> Any:
        if new_lengths is not None:  # Padding follows the real tokens, so only a NaN in it could reach them.
            padding = (torch.arange(q.shape[2], device=self.device) >= new_lengths[:, None])[:, None, :, None]
            k = k.masked_fill(padding, 0)
            v = v.masked_fill(padding, 0)
        keys, values, kv_lengths = history.followed_by(self._shape, self._state, self._longest(), k, v)
        out, lse = hydra(
            q,
            keys,
            values,
            kv_lengths=kv_lengths,
            sliding_window=window,
            sink_tokens=self._shape.sink_tokens,
            scale=options["scale"],
            softcap=options["softcap"],
            return_lse=True,
        )
        self._append(k, v, new_lengths)
        if self._appended_in_graph:
            lost = self.overflowed[:, None, None]
            out.masked_fill_(lost[..., None], torch.nan)
            lse.masked_fill_(lost, torch.nan)
        if new_lengths is not None:
            out.masked_fill_(padding, 0)
            lse.masked_fill_(padding[..., 0], -torch.inf)
        return (out, lse) if options["return_lse"] else out


def backend(device: torch.device) -> Any:
    """Return the module whose `Store` serves this device."""
    if device.type != "cuda":
        return cpu
    # These import Triton, which CPU-only installations lack. Threads that enter `_gpu` by different modules deadlock.
    from .. import _gpu  # noqa: F401
    from . import launch

    return launch
