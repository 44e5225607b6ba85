"""A worker's references: the values it owns, the forks it holds, and the messages that count them."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from rpcdist._base.errors import RpcdistError
from rpcdist._rpc.rref.refcount import ForkId, HeldForks, OwnerTable, ValueId, first_fork_id
from rpcdist._runtime import promise
from rpcdist._runtime.blocking import forbid_after_fork
from rpcdist._runtime.future import Future
from rpcdist._runtime.loop_thread import call_on
from rpcdist._runtime.pools import callback_pool
from rpcdist._runtime.promise import Failure
from rpcdist._transport.transport import Transport
from rpcdist._wire import frame_types

_DELETES_PER_FRAME = 1000
_DELETE_SECONDS = 0.002  # deletes are batched for this long, since each batch wakes three threads


def fail_value(value: Future[Any], make_error: Callable[[], Exception], unretrieved: str | None) -> bool:
    """Put an error in a value's place.

    Each use gets a new exception. A shared one would keep its last user's frames, and so a reference to the value.
    """
    return promise.complete(value, Failure(make_error, unretrieved))


class RRefHandle:
    """One fork of a reference, which is deleted when the handle is collected. Any thread may touch it."""

    __slots__ = ("rrefs", "owner", "value", "fork_id", "ready", "released")

    def __init__(self, rrefs: "RRefTable", owner: int, value: ValueId, fork_id: ForkId, ready: bool) -> None:
        self.rrefs = rrefs
        self.owner = owner
        self.value = value
        self.fork_id = fork_id
        self.ready = ready  # the owner is known to have the value, or the error in its place
        self.released = False

    def release(self) -> None:
        if not self.released:
            self.released = True
            self.rrefs.delete_fork_soon(self.fork_id)

    __del__ = release


class RRefTable:
    """Any thread may touch it. Frames that name a value are posted under `lock`, so none follows its fork's delete."""

    def __init__(self, transport: Transport) -> None:
        self.lock = threading.RLock()  # reentrant, since a finalizer may use a reference
        self._transport = transport
        self.peers = transport.peers
        self._held_forks = HeldForks(self.peers.rank)
        self._owner_table = OwnerTable(len(self.peers.infos))
        self._values: dict[ValueId, Future[Any]] = {}
        self._unclaimed: set[ValueId] = set()  # declared values whose creating call has not arrived
        self._to_delete: deque[ForkId] = deque()
        self._deletes_due = False
        self._retained: Counter[ForkId] = Counter()

    def counts(self) -> tuple[int, int]:
        """How many values this worker owns, and how many references it holds."""
        return len(self._values), len(self._held_forks.held)

    def close(self) -> None:
        with self.lock:
            values, self._values = self._values, {}
        for value in values.values():
            fail_value(value, partial(self.peers.error, self.peers.rank), None)

    # Holding

    def create(self, owner: int) -> RRefHandle:
        with self.lock:
            value = self._held_forks.create(owner)
        return RRefHandle(self, owner, value, first_fork_id(value), False)

    def wrap(self, obj: Any) -> RRefHandle:
        handle = self.create(self.peers.rank)
        promise.complete(self.claim(handle.value), obj)
        handle.ready = True
        return handle

    def check(self, handle: RRefHandle) -> None:
        if handle.rrefs is not self or self.peers.closed:
            forbid_after_fork()
            raise RpcdistError("This RRef belongs to a job that has shut down.")
        if handle.released:
            raise RpcdistError("This RRef was released.")

    def describe(self, handle: RRefHandle) -> str:
        """What is known here about a reference, without waiting or running users' code."""
        if handle.released:
            return "released"
        if self.peers.unreachable(handle.owner):
            return "shut down" if self.peers.closed else "owner lost"
        if handle.owner != self.peers.rank:
            return ""
        value = self._values.get(handle.value)
        if value is None or not value.done():
            return "pending"
        return "failed" if promise.has_failed(value) else type(value.value()).__qualname__

    def export(self, handles: Sequence[RRefHandle], peer: int) -> list[Any]:
        """Make forks for `peer`. The caller must post them to it on the control channel."""
        if not handles:
            return []
        with self.lock:
            for handle in handles:
                self.check(handle)
            return self.add_forks(handles, peer)

    def add_forks(self, handles: Sequence[RRefHandle], peer: int) -> list[Any]:
        """Like `export`, for retained handles, which may have been released."""
        added = defaultdict(list)
        forks = []
        with self.lock:
            if self.peers.unreachable(peer):  # the owners may have reconciled its forks already
                return []
            for handle in handles:
                fork_id = self._held_forks.new_fork_id(peer)
                added[handle.owner].append((handle.value, fork_id))
                forks.append((handle.owner, handle.value, fork_id, handle.ready))
            for owner, pairs in added.items():
                self._transport.post(owner, (frame_types.UPDATE_FORKS, pairs))
        return forks

    def retain(self, handles: Sequence[RRefHandle]) -> None:
        """Keep the forks until `unretain`, even if their handles are released."""
        with self.lock:
            for handle in handles:
                self.check(handle)
            self._retained.update(handle.fork_id for handle in handles)

    def unretain(self, handles: Sequence[RRefHandle]) -> None:
        with self.lock:
            for handle in handles:
                self._retained[handle.fork_id] -= 1
                if not self._retained[handle.fork_id]:
                    del self._retained[handle.fork_id]
                    if handle.released:
                        self.delete_fork_soon(handle.fork_id)

    def adopt(self, forks: Iterable[Any]) -> list[RRefHandle]:
        """Make handles for arriving forks, on the I/O thread. An unused one is collected, which deletes its fork."""
        handles = [RRefHandle(self, *fork) for fork in forks]
        with self.lock:
            for handle in handles:
                self._held_forks.held[handle.fork_id] = handle.owner, handle.value
        return handles

    def delete_fork_soon(self, fork_id: ForkId) -> None:
        """Queue the delete. This takes no lock, since a finalizer can run anywhere."""
        self._to_delete.append(fork_id)
        if not self._deletes_due and not self.peers.closed:
            loop = self._transport.loop
            try:
                self._deletes_due = True
                call_on(loop, loop.call_later, _DELETE_SECONDS, self._send_deletes)
            except BaseException:  # after Ctrl-C, later deletes must not wait for a batch that never goes
                self._deletes_due = False
                raise

    def _send_deletes(self) -> None:
        self._deletes_due = False
        deleted = defaultdict(list)
        with self.lock:
            while self._to_delete:
                fork_id = self._to_delete.popleft()
                # A fork is queued twice if two threads released it at once, or if it was retained.
                if fork_id not in self._retained and (held := self._held_forks.held.pop(fork_id, None)):
                    deleted[held[0]].append((held[1], fork_id))
            for owner, pairs in deleted.items():
                for start in range(0, len(pairs), _DELETES_PER_FRAME):
                    self._transport.post(owner, (frame_types.UPDATE_FORKS, pairs[start : start + _DELETES_PER_FRAME]))

    # Owning

    def declare(self, value: ValueId) -> Future[Any]:
        """Return the value's future, and make it if need be. The asker must be known to hold a fork still."""
        with self.lock:
            self._owner_table.declare(value)
            self._apply_owner_table()
            return self._values[value]

    def claim(self, value: ValueId) -> Future[Any]:
        """Like `declare`, for the call that creates the value."""
        with self.lock:
            future = self.declare(value)
            self._unclaimed.discard(value)
            return future

    def find(self, value: ValueId) -> Future[Any]:
        """Return the value's future for a call on a data channel, which its caller's delete can overtake."""
        future = self._values.get(value)
        if future is None:
            raise RpcdistError("This RRef was released.")
        return future

    def _apply_owner_table(self) -> None:
        table = self._owner_table
        while table.declared:
            value = table.declared.pop()
            self._values[value] = Future()
            self._unclaimed.add(value)
            self._fail_if_orphaned(value)
        if table.freed:
            self._unclaimed.difference_update(table.freed)
            garbage = [self._values.pop(value) for value in table.freed]
            table.freed.clear()
            callback_pool.submit(garbage.clear)  # the values' finalizers are users' code
        for holder in table.start_reconcile():
            self._transport.post(holder, (frame_types.RECONCILE, list(self.peers.lost.items())))

    def _fail_if_orphaned(self, value: ValueId) -> None:
        if value[0] in self._owner_table.lost:
            fail_value(self._values[value], partial(self.peers.error, value[0]), None)

    def on_update_forks(self, peer: int, frame: Any) -> None:
        with self.lock:
            for value, fork_id in frame[1]:
                self._owner_table.toggle(value, fork_id)
            self._apply_owner_table()

    def on_unreachable(self, peer: int) -> None:
        if self.peers.closed:
            return
        with self.lock:
            self._owner_table.lose(self.peers.lost)
            for value in list(self._unclaimed):
                self._fail_if_orphaned(value)
            self._apply_owner_table()

    def on_reconcile(self, owner: int, frame: Any) -> None:
        self._transport.lose(dict(frame[1]))
        with self.lock:
            lost = self.peers.lost
            self._transport.post(
                owner, (frame_types.RECONCILE_REPLY, list(lost.items()), self._held_forks.forked_by(lost, owner))
            )

    def on_reconcile_reply(self, holder: int, frame: Any) -> None:
        lost = dict(frame[1])
        self._transport.lose(lost)
        with self.lock:
            self._owner_table.on_reconcile_reply(holder, lost, frame[2])
            self._apply_owner_table()
