"""The messages of one group, source and tag, and their receives, each first in, first out. It touches no socket."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any, NamedTuple

from rpcdist._collectives.buffers.objects import ArrayMeta, RecvBuffer
from rpcdist._runtime.promise import PENDING
from rpcdist._transport.data.large_messages import Body

if TYPE_CHECKING:
    from rpcdist._collectives.point_to_point.delivery import Delivery
    from rpcdist._collectives.point_to_point.receiver import Receive


class Address(NamedTuple):
    group: bytes
    peer: int
    tag: int


class Message:
    """A message that has arrived or been announced. Its `Delivery` may touch it, or else whoever has its queue."""

    __slots__ = ("key", "meta", "body", "handles", "cost", "buffer", "is_in_out", "outcome", "stops")

    def __init__(self, key: int, meta: ArrayMeta | None, body: Body, handles: list[Any], cost: int) -> None:
        self.key = key  # the id of a large message, or a negative number
        self.meta = meta
        self.body = body
        self.handles = handles
        self.cost = cost  # the credit that its sender has yet to get back
        self.buffer: RecvBuffer | None = None  # a large array, once it has been fetched
        self.is_in_out = False  # whether that buffer is a user's `out`
        self.outcome: Any = PENDING  # what a receive without `out` gets, once a delivery has made it
        self.stops = 0  # how many of its deliveries were stopped

    @property
    def needs_fetch(self) -> bool:
        return self.key >= 0 and self.buffer is None and self.outcome is PENDING


class MatchQueue:
    """Only a thread that holds its owner's lock may touch it.

    A message stays first in line until a receive has its value. Matching pauses during a delivery: if the sender or
    the receiver gives up, the other must get the next in line. It also pauses while there is a `keeper`.
    """

    __slots__ = ("messages", "receives", "delivery", "keeper", "taken", "unwanted", "overdue", "is_asked")

    def __init__(self) -> None:
        self.messages: OrderedDict[int, Message] = OrderedDict()
        self.receives: OrderedDict[Receive, None] = OrderedDict()
        self.delivery: Delivery | None = None
        self.keeper: Receive | None = None  # of a `sendrecv` that has a message, but whose send may yet fail
        self.taken = 0  # how many messages have gone to receives; each receive keeps its place in that order
        self.unwanted: dict[int, Receive] = {}  # by place: those that give their message back if all later ones do
        self.overdue: list[Receive] = []  # those that could not fail because of a delivery
        self.is_asked = False  # whether the sender holds a message back, and wants to hear of a receive for it

    @property
    def is_empty(self) -> bool:
        return not (self.messages or self.receives or self.delivery or self.keeper or self.unwanted or self.is_asked)

    def put_first(self, message: Message) -> None:
        self.messages[message.key] = message
        self.messages.move_to_end(message.key, last=False)
