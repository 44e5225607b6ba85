"""Matches the messages of one group, source and tag with their receives, first in, first out. It touches no socket."""

from collections import deque
from typing import Any, Generic, NamedTuple, TypeVar

from rpcdist._collectives.buffers.objects import ArrayMeta
from rpcdist._transport.data.large_messages import Body

R = TypeVar("R")


class Message(NamedTuple):
    meta: ArrayMeta | None
    body: Body
    handles: list[Any]


class MatchQueue(Generic[R]):
    """Only a thread that holds its owner's lock may touch it.

    Matching pauses while a large message is fetched: if its sender cancels it, its receive must get the next one.
    """

    def __init__(self) -> None:
        self.messages: deque[Message] = deque()
        self.receives: deque[R] = deque()
        self.is_paused = False
        self._fetching: Message | None = None  # None too once the sender has retracted it

    def take_message(self) -> None:
        message = self.messages.popleft()
        if isinstance(message.body, int):
            self.is_paused, self._fetching = True, message

    def retract(self, body: Body) -> None:
        self.messages = deque(message for message in self.messages if message.body != body)
        if self._fetching and self._fetching.body == body:
            self._fetching = None

    def put_back(self, receive: R) -> None:
        """Undo the match of a message that has not begun to arrive. Matching stays paused."""
        self.receives.appendleft(receive)
        if self._fetching:
            self.messages.appendleft(self._fetching)

    def resume(self) -> None:
        self.is_paused, self._fetching = False, None
