"""Makes the lane between two workers, in the background. Each dials the other once, and a failure only means no lane.

The connection that the lower rank dials carries the messages, and the other one the verdicts on large ones.
"""

import contextlib
import logging
import os
import secrets
import socket
import struct
import sys
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, cast

from rpcdist._base.errors import RpcdistError
from rpcdist._runtime.loop_thread import call_on
from rpcdist._runtime.pools import transfer_pool
from rpcdist._runtime.thread_pool import GuardedTask
from rpcdist._transport.data.channel import ChannelClosed, ChannelTimeout, DataChannel
from rpcdist._transport.transport import Transport

if TYPE_CHECKING:
    from rpcdist._speedups._c import Lane

logger = logging.getLogger("rpcdist")

LANE = b"lane"  # the purpose in a handshake

_MAX_LANES = 64  # each takes three descriptors, and about half a MiB
_SETUP_SECONDS = 30.0  # a worker of a release without lanes never answers
_WELCOME = sys.byteorder[0].encode()  # records are in the byte order of their host
_UCRED = struct.Struct("iII")


class LaneSetup:
    """It is for the I/O thread, but for `_connect`."""

    def __init__(self, transport: Transport, install: Callable[[int, "Lane"], None]) -> None:
        self._transport = transport
        self._install = install
        self._tried: set[int] = set()
        self._inboxes: dict[int, SimpleQueue[DataChannel | None]] = {}  # of those under way: what the peer dialed
        self._made = 0

    def start(self, peer: int) -> None:
        has_room = self._made + len(self._inboxes) < _MAX_LANES
        if self._transport.speedups and has_room and peer not in self._tried:
            self._tried.add(peer)
            inbox = self._inboxes[peer] = SimpleQueue()
            transfer_pool.submit(GuardedTask(partial(self._connect, peer, inbox), partial(self._give_up, peer)))

    def on_channel(self, channel: DataChannel) -> None:
        if isinstance(channel.sock, socket.socket):  # else it has TLS
            self.start(channel.peer)
            if inbox := self._inboxes.get(channel.peer):
                with contextlib.suppress(OSError):
                    channel.sock.send(_WELCOME)
                    inbox.put(channel)
                    return
        self._transport.channels.discard(channel)

    def end(self, peer: int, lane: "Lane | None" = None) -> None:
        if inbox := self._inboxes.pop(peer, None):
            with contextlib.suppress(Empty):
                while channel := inbox.get_nowait():
                    self._transport.channels.discard(channel)
            inbox.put(None)
            if lane:
                self._made += 1
                self._install(peer, lane)

    def _give_up(self, peer: int, error: BaseException) -> None:
        expected = ChannelClosed, ChannelTimeout, Empty, OSError, MemoryError, RpcdistError
        level = logging.DEBUG if isinstance(error, expected) else logging.WARNING
        logger.log(level, "Messages to %s stay on the control channel: %r", self._transport.peers.infos[peer], error)
        call_on(self._transport.loop, self.end, peer)

    def _connect(self, peer: int, inbox: SimpleQueue[DataChannel | None]) -> None:
        transport, deadline = self._transport, monotonic() + _SETUP_SECONDS
        with contextlib.ExitStack() as undo:
            dialed = transport.channels.dial(peer, LANE, deadline)
            undo.callback(transport.channels.discard, dialed)
            if dialed.read(1) != _WELCOME or not (accepted := inbox.get(timeout=max(deadline - monotonic(), 0))):
                raise ChannelClosed(peer)
            undo.callback(transport.channels.discard, accepted)
            accepted.deadline = deadline
            is_first = transport.peers.rank < peer
            data, verdicts = (dialed, accepted) if is_first else (accepted, dialed)
            socks = cast(list[socket.socket], [data.sock, verdicts.sock])
            memfd, pid = -1, 0
            if socks[0].family == socket.AF_UNIX:
                memfd = self._share_memory(socks[0], undo) if is_first else _receive_memory(data)
                if data.settings.direct_copy:
                    pid, *_ = _UCRED.unpack(socks[0].getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
            limit = transport.peers.members[peer].max_message_bytes
            fds = [sock.fileno() for sock in socks]
            lane = transport.speedups.Lane(*fds, memfd, is_first, pid, min(limit, sys.maxsize), secrets.randbits(64))
            for sock in socks:
                sock.detach()
        call_on(transport.loop, self.end, peer, lane)

    def _share_memory(self, sock: socket.socket, undo: contextlib.ExitStack) -> int:
        undo.callback(os.close, memfd := os.memfd_create("rpcdist-lane"))
        os.posix_fallocate(memfd, 0, self._transport.speedups.LANE_FILE_BYTES)  # or a shortage would be a SIGBUS
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", memfd)
        sock.sendmsg([b"m"], [rights], socket.MSG_NOSIGNAL)
        return memfd


def _receive_memory(channel: DataChannel) -> int:
    """The channel closes the descriptor."""
    channel.read(1)
    if not channel.received_fds:
        raise OSError("there was no descriptor left for its memory")
    return channel.received_fds[0]
