"""The work list alone, for batches of a server's size: it covers all the work, fits its memory, and is balanced."""

import heapq
from collections import Counter
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch
from common.loading import internal
from hypothesis import given, settings
from hypothesis import strategies as st
from support import starts

HEADS = 32
KV_HEADS = 8
ROWS = 128
KEYS = 128
BLOCKS = 132
RUNNING = [(1, 512 + 249 * i) for i in range(64)]


def plan(kernel, requests, **options):
    """Return the list that the planner writes for Hopper's tiles. No tensor that the attention would read exists."""
    arguments, layouts, lists = (internal(kernel, x) for x in ("_call.arguments", "_gpu.layouts", "_gpu.work_list"))
    queries, keys = zip(*requests, strict=True)
    q = torch.empty(sum(queries), HEADS, 128, dtype=torch.bfloat16)
    k = torch.empty(1, 16, KV_HEADS, 128, dtype=torch.bfloat16)
    table = torch.empty(1, 1, dtype=torch.int32).expand(len(requests), 2**16)
    extras = arguments.Extras(block_table=table, cu_seqlens_q=starts(queries, "cpu"), cu_seqlens_k=starts(keys, "cpu"))
    options = arguments.Options(softmax_scale=1.0, window_right=0, tokens_first=True, **options)
    call = layouts.forward_call(q, k, k, extras, options)
    call = call._replace(gpu=call.gpu._replace(multiprocessors=1))  # Fewer blocks of the planner interpret faster.
    call, extent = layouts.place_forward(call, q, k, k, layouts.cache_size_of(k, extras, options))
    planner = lists.Planner(call, lists.ItemShape(ROWS, KEYS, BLOCKS))
    given = {}
    planner._merge = SimpleNamespace(run=lambda *_, **values: given.update(values))
    planner.run(planner._merge, extent, q, k, k, extras, q, None, None, 0)
    (_, _, wide, thin, wide_blocks, merges, _, _), *entries = given["listed"].entries.tolist()
    first_merge = planner.work_list.first_merge
    assert wide + thin <= first_merge
    assert first_merge + merges <= len(entries)
    return SimpleNamespace(
        queues=[entries[:wide], entries[wide : wide + thin]],
        wide_blocks=wide_blocks,
        merges=entries[first_merge : first_merge + merges],
        cells=len(given["listed"].partials),
        bytes=sum(x.nbytes for x in given["listed"]),
    )


def assert_covers(listed, requests):
    items = [item[:6] for queue in listed.queues for item in queue]
    splits = {row: count for row, _, _, _, count, _ in items}
    rows = [queries * HEADS // KV_HEADS for queries, _ in requests]
    streams = [(row, head) for row in range(len(requests)) if rows[row] for head in range(KV_HEADS)]
    assert Counter(tuple(item[:5]) for item in items) == Counter(
        (row, head, first, split, splits[row])
        for row, head in streams
        for first in range(0, rows[row], ROWS)
        for split in range(splits[row])
    )
    cells = {(row, head): cell for row, head, _, _, count, cell in items if count > 1}
    assert Counter(
        (row, head, first, count, cell) for row, head, first, _, count, cell, _, _ in listed.merges
    ) == Counter(
        (row, head, first, splits[row], cell) for (row, head), cell in cells.items() for first in range(0, rows[row], 8)
    )
    end = 0
    for (row, _), cell in sorted(cells.items(), key=lambda pair: pair[1]):
        assert cell >= end
        end = cell + rows[row] * splits[row]
    assert end <= listed.cells
    assert listed.bytes <= 64e6


@pytest.mark.parametrize("invariant", [False, True])
def test_the_list_covers_any_batch_once(kernel, interpreter, invariant):
    request = st.tuples(st.integers(0, 17) | st.integers(0, 700), st.integers(0, 300) | st.integers(0, 2**20))

    @settings(max_examples=12)
    @given(st.lists(request, min_size=1, max_size=6), st.integers(1, 3))
    def run(requests, copies):
        requests = [(1, 5), *requests * copies]
        assert_covers(plan(kernel, requests, batch_invariant=invariant), requests)

    run()


def test_a_batch_longer_than_a_scan(kernel, interpreter):
    requests = [(0, 0)] * 254 + [(40, 90_000), (1, 70_000), (1, 900), (300, 300)]
    assert_covers(plan(kernel, requests), requests)


@pytest.mark.parametrize(
    "requests",
    [
        [(8192, 8192)],
        [(64, 32768)] * 4,
        [(40, 65536)],
        [(300, 65536)],
        [(1, 65536), (512, 512)],
        [(1, 200_000), (1, 100), (100, 30_000)],
        [*RUNNING[1:], (2048, 8192)],
        [*RUNNING[1:], (256, 16384)],
    ],
)
def test_the_blocks_end_together(kernel, interpreter, requests):
    """Blocks draw as the kernels do, in a model where a tile of keys takes a thin item less time than a wide one."""
    listed = plan(kernel, requests)
    assert_covers(listed, requests)
    queues = [iter(queue) for queue in listed.queues]
    clocks = [(0.0, block >= listed.wide_blocks) for block in range(BLOCKS)]
    while item := next(queues[clocks[0][1]], None) or next(queues[not clocks[0][1]], None):
        row, _, first, _, splits, *_ = item
        queries, keys = requests[row]
        seen = min(keys - queries + (first + ROWS) * KV_HEADS // HEADS, keys)
        time = seen / splits * (0.6 if queries <= 16 else 1.0) + 2 * KEYS
        heapq.heapreplace(clocks, (clocks[0][0] + time, clocks[0][1]))
    ends = [end for end, _ in clocks]
    assert max(ends) <= 1.15 * sum(ends) / BLOCKS + KEYS


def test_beside_decoding_the_tiles_that_read_the_same_keys_are_drawn_together(kernel, interpreter):
    wide, _ = plan(kernel, [*RUNNING[1:], (256, 16384)]).queues
    streams = [(kv_head, split) for _, kv_head, _, split, *_ in wide]
    runs = [len(list(run)) for _, run in groupby(streams)]
    assert set(runs) == {256 * HEADS // KV_HEADS // ROWS}
