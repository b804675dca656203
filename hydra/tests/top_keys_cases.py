"""Inputs for `top_keys`, and the lists that it must return."""

import torch
from support import FP8, REFERENCES

key_scores = REFERENCES["key_scores"]


def integers(*shape, dtype=torch.float32, device="cpu"):
    """With these, every score is exact in any order of summation, and on short accumulators."""
    return torch.randint(-2, 3, shape).float().to(dtype).to(device)


def best_of(scores, allowed, count):
    """The best of the allowed positions for one query, in order. `scores` is a list."""
    ordered = sorted(allowed, key=lambda s: (1, 0, s) if scores[s] != scores[s] else (0, scores[s], s))
    return sorted(ordered[max(len(ordered) - count, 0) :])


def expected_lists(q, k, weights, count, starts=None, ends=None, k_scales=None, block_table=None, max_keys=None):
    """A paged `k` is `[pages, page_size, dim]` here."""
    keys = k.double().reshape(-1, k.shape[-1])
    scales = None if k_scales is None else k_scales.flatten()
    all_scores = key_scores(q.double().flatten(0, -3), keys, weights.flatten(0, -2), scales).cpu()
    lists = []
    for query, scores in enumerate(all_scores.tolist()):
        slots = range(len(keys))
        if block_table is not None:
            pages = block_table[query // (len(all_scores) // len(q))].tolist()
            size = k.shape[1]
            slots = [page * size + at if 0 <= page < len(k) else None for page in pages for at in range(size)]
        start = 0 if starts is None else max(int(starts.flatten()[query]), 0)
        end = len(slots) if ends is None else min(int(ends.flatten()[query]), len(slots))
        allowed = range(start if max_keys is None else max(start, end - max_keys), end)
        by_position = {s: scores[slots[s]] for s in allowed if slots[s] is not None}
        chosen = [slots[s] for s in best_of(by_position, by_position, count)]
        lists.append(chosen + [-1] * (count - len(chosen)))
    return torch.tensor(lists, dtype=torch.int32).view(*q.shape[:-2], count)


def assert_same_lists(lists, expected):
    assert lists.is_contiguous()
    torch.testing.assert_close(lists.cpu(), expected.cpu(), rtol=0, atol=0)


def check(kernel, q, k, weights, count, **options):
    assert_same_lists(kernel.top_keys(q, k, weights, count, **options), expected_lists(q, k, weights, count, **options))


def pack_pages(codes, scales):
    """Pages as engines keep them for DeepGEMM: `[pages, page_size, 1, dim + 4]`, each with its codes first."""
    pages = torch.cat([codes.view(torch.uint8).flatten(1), scales.view(torch.uint8)], 1)
    return pages.view(*codes.shape[:2], 1, -1)


def with_scores(scores, device):
    """q, k, the weights and the scales for one query whose keys have exactly these scores."""
    ones = torch.ones(len(scores), 16).to(FP8).to(device)
    return ones[:1, None], ones, torch.full((1, 1), 1 / 16, device=device), scores.to(device)
