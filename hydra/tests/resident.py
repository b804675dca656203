"""Judging a `ResidentCache` by the tokens that went into it, in fp64."""

import torch
from support import assert_right


def make(kernel, k, max_tokens, **options):
    return kernel.ResidentCache(*k.shape[:2], k.shape[3], max_tokens, dtype=k.dtype, device=k.device, **options)


def tokens_read(cache, row, head):
    read = cache.tokens_read()[row, head]
    return read[read >= 0]


def shares(q, keys, older, page_size, scale):
    """Of each older page, from `keys` after the sinks with each channel's range over 64 tokens cut in four."""
    rounded = []
    for block in keys[: len(keys) // page_size * page_size].double().split(max(page_size, 64)):
        low, step = block.amin(0), (block.amax(0) - block.amin(0)) / 4
        code = ((block - low) / step).nan_to_num(0).floor().clamp(max=3)
        rounded.append((low + step / 2).bfloat16().double() + code * step.bfloat16().double())
    scores = q.double() @ torch.cat(rounded)[: older * page_size].T * scale
    slack = 2**-7 * (q.double().square() @ keys.double().square().T).sqrt().max() * abs(scale)  # of products in bf16
    return scores.softmax(1).unflatten(1, (older, page_size)).sum(2).mean(0), slack


def assert_attends_right(cache, q, k, v, lengths=None, **options):
    """It reads the right tokens, and is exact over them. Each row of `k` and `v` has gone in up to its length."""
    shape, (out, lse) = cache._shape, cache.attend(q, return_lse=True, **options)
    lengths, group = lengths or [k.shape[2]] * len(k), q.shape[1] // k.shape[1]
    assert cache.lengths.tolist() == lengths
    assert out.is_contiguous()
    for row, length in enumerate(lengths):
        for head in range(k.shape[1]):
            read, heads = tokens_read(cache, row, head), (slice(row, row + 1), slice(head * group, (head + 1) * group))
            token = torch.arange(length, device=k.device)
            seen = torch.isin(token, read)
            assert read.tolist() == token[seen].tolist()
            assert seen[: shape.sink_tokens].all() and seen[-shape.recent_tokens :].all()
            assert seen.all() if length <= shape.budget else shape.budget - shape.page_size < len(read) <= shape.budget
            held = (x[row, head, read][None, None] for x in (k, v))
            if length:
                assert_right((out[heads].contiguous(), lse[heads]), q[heads], *held, **options)
            else:
                assert not out[heads].any() and (lse[heads] == -torch.inf).all()
            older = (length - shape.sink_tokens - shape.recent_tokens) // shape.page_size
            chosen = seen[shape.sink_tokens :: shape.page_size][: max(older, 0)]
            if chosen.any() and not chosen.all():
                scale = options.get("scale", q.shape[-1] ** -0.5)
                keys = k[row, head, shape.sink_tokens : length]
                share, slack = shares(q[heads].flatten(0, 2), keys, older, shape.page_size, scale)
                assert share[~chosen].max() <= share[chosen].min() * 2 ** (1 / 32) * slack.exp() + 2**-31
    return out
