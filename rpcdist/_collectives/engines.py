"""Gives a communicator an *engine*, with which the compiled module runs its usual collectives.

`_speedups/engine.h` says how an engine works. A communicator has one on all of its members or on none.
"""

import contextlib
import os
import sys
from array import array
from functools import partial
from typing import Any, NoReturn

from rpcdist._collectives.algorithms import data_movement, reduce, v_collectives
from rpcdist._collectives.comm.rounds import Rounds
from rpcdist._collectives.transports.sockets import SocketTransport
from rpcdist._transport.data.channel import ChannelClosed, ChannelTimeout
from rpcdist._transport.local_failure import is_from_signal_handler
from rpcdist._transport.transport import Transport

# In the order of `enum operation`.
_FUNCTIONS = (
    data_movement.barrier, data_movement.broadcast, data_movement.gather, data_movement.all_gather,
    data_movement.scatter, data_movement.all_to_all,
    v_collectives.gatherv, v_collectives.all_gatherv, v_collectives.scatterv, v_collectives.all_to_allv,
    reduce.reduce, reduce.all_reduce, reduce.reduce_scatter, reduce.scan, reduce.exscan,
    data_movement.agree, data_movement.regroup,
)  # fmt: skip

_MAX_BOARD_MEMBERS = 64
# Each member of a mesh sends to every other in each round. Past this, or half of it where members can share their
# host's messages, the steps of `schedules/check.py` cost less.
_MAX_MESH_MEMBERS = 8
_ROUND_BYTES = 256 << 10  # what a member sends in a round stays in its core's cache
_MIN_SPLIT_BYTES = 32 << 10
_CACHE_LINE = 64
_NO_LIMIT = 2**63 - 1


class Engines:
    """A worker has one. Only the thread that runs a communicator's collective may call `start` for it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.traffic = array("q", [0, 0])  # the bytes that all its engines have sent and received

    def start(self, rounds: Rounds) -> None:
        """Every member calls this at the start of the same collective. A shortage on one leaves all without."""
        comm, members = rounds.comm, rounds.ranks.members
        sockets = comm.transport
        if not isinstance(sockets, SocketTransport) or not 1 < len(members) <= _MAX_BOARD_MEMBERS:
            return
        sockets.begin(comm.partners, rounds.deadline)
        offer = self._transport.speedups and (sys.byteorder, sockets.kind())
        offers = set(rounds.all_gather(offer).values())
        if None in offers or len({order for order, _ in offers}) > 1:
            return
        kinds = {kind for _, kind in offers}
        is_board = kinds == {"unix"}
        shares_hosts = 1 < len(comm.topology.hosts) < len(members)
        most = _MAX_MESH_MEMBERS // 2 if shares_hosts else _MAX_MESH_MEMBERS
        if not is_board and ("tls" in kinds or len(members) > most):
            return
        engine = (self._open_board if is_board else self._open_mesh)(rounds, sockets)
        if not all(rounds.all_gather(engine is not None).values()):
            return
        sockets.engine = engine
        if not is_board:
            for channel in sockets.give_up_channels():
                engine.feed(members.index(channel.peer), channel.unread)
        comm.engine = engine
        rounds.raise_if_revoked()  # an abort may have come before there was an engine to tell

    def _open_board(self, rounds: Rounds, sockets: SocketTransport) -> Any:
        """The first member makes the memory. Its descriptor reaches the others along the argument check's steps."""
        size, held = len(rounds.ranks.members), array("i")
        split_bytes = max(_ROUND_BYTES // (size - 1), _MIN_SPLIT_BYTES)
        engine = None
        try:
            if is_first := rounds.rank == rounds.comm.members[0]:
                with _unless_short():
                    held.extend(map(os.memfd_create, ["rpcdist-board"], [os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING]))
                    engine = self._board(rounds, split_bytes, held[0], is_first)
            for to, source, _ in rounds.comm.check.steps:
                sockets.pass_descriptor(to, source, held)
            if held and not is_first:
                with _unless_short():
                    engine = self._board(rounds, split_bytes, held[0], is_first)
            return engine
        finally:
            while held:
                os.close(held.pop())

    def _board(self, rounds: Rounds, split_bytes: int, descriptor: int, is_first: bool) -> Any:
        engine = self._new(rounds, _ROUND_BYTES, split_bytes, _NO_LIMIT)
        engine.open_board(descriptor, is_first)
        return engine

    def _open_mesh(self, rounds: Rounds, sockets: SocketTransport) -> Any:
        members = rounds.ranks.members
        sockets.begin(set(members) - {rounds.rank}, rounds.deadline)
        part_bytes = _ROUND_BYTES // (len(members) - 1)
        # The mesh sends every part straight to its receiver. For large data among more than two, Python's algorithms
        # send less, and from some size on they save a copy.
        max_part_bytes = part_bytes if len(members) > 2 else (sockets.zero_copy_from or _NO_LIMIT) - 1
        with _unless_short():
            engine = self._new(rounds, part_bytes, part_bytes, max_part_bytes)
            engine.open_mesh([-1 if rank == rounds.rank else sockets.descriptor(rank) for rank in members])
            return engine
        return None

    def _new(self, rounds: Rounds, shared_bytes: int, split_bytes: int, max_part_bytes: int) -> Any:
        transport, members = self._transport, rounds.ranks.members

        def whole_lines(nbytes: int) -> int:
            return max(1, min(nbytes, transport.chunk_bytes) // _CACHE_LINE) * _CACHE_LINE

        return transport.speedups.Engine(
            size=len(members),
            me=members.index(rounds.rank),
            shared_bytes=whole_lines(shared_bytes),
            split_bytes=whole_lines(split_bytes),
            max_part_bytes=max_part_bytes,
            max_result_bytes=min(_NO_LIMIT, *(transport.peers.members[rank].max_message_bytes for rank in members)),
            may_spin=transport.may_spin,
            functions=_FUNCTIONS,
            fail=partial(_fail, members),
            traffic=self.traffic,
        )


@contextlib.contextmanager
def _unless_short() -> Any:
    try:
        yield
    except (OSError, MemoryError) as error:
        if is_from_signal_handler(error):
            raise


def _fail(members: tuple[int, ...], index: int, error_number: int) -> NoReturn:
    """Raise what a channel would. `index` is a peer's, this member's own after an abort, or -1 after the deadline."""
    if index < 0:
        raise ChannelTimeout
    raise ChannelClosed(members[index]) from OSError(error_number, os.strerror(error_number)) if error_number else None
