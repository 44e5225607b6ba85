"""Moves the frames of a data channel on a Unix socket into a ring: two byte streams in shared memory.

The dialer makes the ring and offers it in its first frame. If either end lacks the compiled module, memory or a
descriptor, the channel stays as it was. Chunks stay on the socket and its copy paths in any case.

Whoever closes or aborts the channel shuts the ring. A process that dies cannot, so a sleeping dialer also watches the
socket. The other end, which may be idle for long, is aborted when the dialer is lost.
"""

import os
import select
import socket
from typing import TYPE_CHECKING, Any, cast

from rpcdist._transport.local_failure import is_from_signal_handler
from rpcdist._transport.sigpipe import NO_SIGNAL
from rpcdist._wire import frame_types
from rpcdist._wire.frames import pack, unpack, with_length

if TYPE_CHECKING:
    from rpcdist._transport.data.channel import DataChannel

MOST_RINGS = 32  # that one worker makes, of 1 MiB each
_WATCH_MILLISECONDS = 100

_OFFER = with_length(pack((frame_types.RING,)))


def offer_ring(channel: "DataChannel") -> None:
    """Call this on a channel that has just been dialed. It raises as the channel's methods do."""
    speedups = channel.settings.speedups
    if not speedups or channel.kind != "unix":
        return
    channel.ring_makers.add(channel)  # before the check, so that two threads cannot both take the last
    if len(channel.ring_makers) <= MOST_RINGS and _send_offer(channel) and unpack(channel.receive_frame()):
        channel.use_ring(_WatchingPoller(channel.mapped_ring, channel.sock))
    else:
        channel.drop_ring()


def _send_offer(channel: "DataChannel") -> bool:
    fds = channel.received_fds  # the channel closes what Ctrl-C leaves here
    try:
        fds.extend(map(os.memfd_create, ("rpcdist-ring",)))
        os.ftruncate(fds[0], channel.settings.speedups.RING_BYTES)
        channel.map_ring(fds[0], is_dialer=True)
        cast(socket.socket, channel.sock).sendmsg([_OFFER], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)], NO_SIGNAL)
    except (OSError, MemoryError) as error:  # if the peer is gone, the next frame finds that out
        if is_from_signal_handler(error):
            raise
        return False
    finally:
        channel.close_received_fds()
    channel.bytes_sent += len(_OFFER)
    return True


def on_ring(channel: "DataChannel", frame: Any) -> None:
    try:
        if channel.settings.speedups and channel.received_fds:  # the kernel drops one that there is no room for
            channel.map_ring(channel.received_fds[0], is_dialer=False)
    except (OSError, MemoryError):
        pass
    channel.close_received_fds()
    channel.send_frame(pack(channel.mapped_ring is not None))
    channel.flush()
    if channel.mapped_ring:
        channel.use_ring(channel.mapped_ring)


class _WatchingPoller:
    """Polls a ring, and shuts it if the socket's other end has gone."""

    def __init__(self, ring: Any, sock: Any) -> None:
        self._ring = ring
        self._hung_up = select.poll()
        self._hung_up.register(sock, select.POLLHUP)

    def poll(self, milliseconds: int) -> bool:
        if self._ring.poll(milliseconds and min(milliseconds, _WATCH_MILLISECONDS)):
            return True
        if milliseconds and self._hung_up.poll(0):
            self._ring.shut()
        return False
