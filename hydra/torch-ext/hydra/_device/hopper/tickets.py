"""How the producer tells the consumers of a work list's items.

A ticket holds all that the producer has worked out for an item. Were the consumers to read the list themselves, their
loads would delay each item. Both sides count the tickets that they have `taken`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..._common.hopper.rings import CONSUMER_WARPS, CONSUMERS, Ring, claim, publish, release, ring_of, take
from ..geometry import KeyRange
from ..sequences import Sequence
from ..work_list import Item

FIELDS = gl.constexpr(32)


class Work(NamedTuple):
    """An item, and the keys that it reads. Its split takes every `item.splits`th tile of them."""

    item: Item
    sequence: Sequence
    key_range: KeyRange
    num_rows: gl.tensor
    steps: gl.tensor  # The number of its tiles of keys.
    turn: gl.tensor  # The turn of the first one in the rings.


# A ticket holds a `Work`'s fields in order. These are the numbers of its fields up to the end of each part.
ITEM_END = gl.constexpr(len(Item._fields))
SEQUENCE_END = gl.constexpr(ITEM_END.value + len(Sequence._fields))
KEY_RANGE_END = gl.constexpr(SEQUENCE_END.value + len(KeyRange._fields))
WORK_END = gl.constexpr(KEY_RANGE_END.value + len(("num_rows", "steps", "turn")))


@gluon.jit
def work_ring() -> Ring:
    """Make a ring of tickets that each hold a whole `Work`."""
    slots = gl.allocate_shared_memory(gl.int32, [2, FIELDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return ring_of(slots, WRITERS=1, READERS=CONSUMERS)


@gluon.jit
def send_ticket(tickets: Ring, taken: gl.tensor, values: gl.tuple) -> None:
    """Send these values, and zeros after them."""
    gl.static_assert(len(values) <= FIELDS, "the values must fit in a ticket")
    field = gl.arange(0, FIELDS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    ticket = field * 0
    for FIELD in gl.static_range(len(values)):
        ticket = gl.where(field == FIELD, values[FIELD], ticket)
    claim(tickets, taken).store(ticket)
    publish(tickets, taken)


@gluon.jit
def announce_work(tickets: Ring, taken: gl.tensor, work: Work) -> None:
    send_ticket(tickets, taken, work.item + work.sequence + work.key_range + (work.num_rows, work.steps, work.turn))


@gluon.jit
def announce_end(tickets: Ring, taken: gl.tensor) -> None:
    """Send work of no steps."""
    send_ticket(tickets, taken, ())


@gluon.jit
def await_work(tickets: Ring, taken: gl.tensor) -> Work:
    ticket = take(tickets, taken).load(gl.BlockedLayout([1], [32], [CONSUMER_WARPS], [0]))
    release(tickets, taken)
    # Each lane has one field. A shuffle also shows ptxas that the warp agrees, so the value gets a uniform register.
    values: gl.tuple = ()
    for FIELD in gl.static_range(WORK_END):
        values += (gl.sum(gl.gather(ticket, gl.full([1], FIELD, gl.int32, ticket.type.layout), 0), 0),)
    return Work(
        item=Item(*values[:ITEM_END]),
        sequence=Sequence(*values[ITEM_END:SEQUENCE_END]),
        key_range=KeyRange(*values[SEQUENCE_END:KEY_RANGE_END]),
        num_rows=values[KEY_RANGE_END],
        steps=values[KEY_RANGE_END + 1],
        turn=values[KEY_RANGE_END + 2],
    )
