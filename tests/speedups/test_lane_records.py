"""A lane's end, facing a peer that writes the bytes of docs/wire-format.md by hand, or nonsense."""

import contextlib
import math
import mmap
import os
import random
import socket
import struct

import numpy as np
import pytest

from rpcdist import _speedups
from rpcdist._collectives.point_to_point.lane_messages import OBJECT, Unfinished, eager_message
from rpcdist._runtime.promise import Failure
from rpcdist._speedups.arrays import NAMES
from rpcdist._wire.frames import pack

speedups = _speedups.load()
pytestmark = pytest.mark.skipif(speedups is None, reason="the compiled module is missing")

GROUP = bytes(range(16))
HEADER = struct.Struct("4BIQ16s8q4Q")
EAGER, STREAMED, CONFIRMED, DIRECT = range(4)
TAKEN = 2
RING_BYTES, STATE_BYTES = 256 << 10, 64 << 10
HEAD, TAIL, VERDICT, WAY_BYTES = 0, 128, 384, 512
ITEM_BYTES = [2 if name == "bfloat16" else np.dtype(name).itemsize for name in NAMES]
EXTREMES = 0, 1, 65_535, 65_536, RING_BYTES + 1, 2**31, 2**32 + 8, 2**62, 2**63, 2**64 - 1
COOKIE = np.array([0x1234], np.uint64)
MEDIA = pytest.mark.parametrize("is_shared", [True, False], ids=["shm", "socket"])


class Peer:
    """The lower rank of a lane, whose other end is `port`."""

    def __init__(self, stack, is_shared):
        (self.data, data), (self.verdicts, verdicts) = socket.socketpair(), socket.socketpair()
        for sock in self.data, self.verdicts:
            stack.enter_context(sock).setblocking(False)
        memfd, self.memory = -1, None
        if is_shared:
            stack.callback(os.close, memfd := os.memfd_create("test"))
            os.ftruncate(memfd, speedups.LANE_FILE_BYTES)
            self.memory = stack.enter_context(mmap.mmap(memfd, 0))
        self.lane = speedups.Lane(data.detach(), verdicts.detach(), memfd, False, os.getpid(), 2**40, 0)
        self.lane.credit = 2**40
        asked = [lambda _: True] * 4
        self.port = speedups.Port(GROUP, {0: 0}, {0: self.lane}, {}, set(), *asked, Unfinished, 2**20, 2**40, False)
        stack.callback(vars(self).clear)  # a lane closes its sockets when it is dropped

    def set(self, offset, value):
        struct.pack_into("Q", self.memory, offset, value)

    def write(self, stream):
        if self.memory is None:
            self.data.sendall(stream)
        else:
            self.memory[STATE_BYTES : STATE_BYTES + len(stream)] = stream
            self.set(VERDICT, 4)  # the first offer is open
            self.set(HEAD, len(stream))

    def verdict(self):
        return struct.unpack("Q", self.memory[VERDICT : VERDICT + 8] if self.memory else self.verdicts.recv(8))[0]


def record(x, form=EAGER, mark=1):
    shape, cookie = (*x.shape, *[0] * (6 - x.ndim)), (COOKIE.ctypes.data, COOKIE[0])
    fields = form, 1, NAMES.index(x.dtype.name), x.ndim, 0, 0, GROUP, 0, x.nbytes, *shape, 1, x.ctypes.data, *cookie
    payload = b"" if form == DIRECT else x.tobytes()
    return HEADER.pack(*fields) + payload + bytes(63 - len(payload) % 64) + bytes([mark])


def offers(is_shared):
    return [STREAMED, DIRECT if is_shared else CONFIRMED]


@MEDIA
def test_records_are_read_as_documented_and_void_ones_are_skipped(is_shared):
    small, large = np.arange(6, dtype=np.int16).reshape(2, 3), np.arange(10_000.0)
    for form in offers(is_shared):
        with contextlib.ExitStack() as stack:
            peer = Peer(stack, is_shared)
            peer.write(record(-small, mark=0) + record(small) + record(large, form))
            for x in small, large:
                got = peer.port[0, 0, None, 10.0]
                assert got.dtype == x.dtype and np.array_equal(got, x)
            if form == CONFIRMED:
                assert peer.verdict() == 4 + 1  # all read
            assert peer.verdict() == 4 + TAKEN


def test_lengths_have_64_bits():
    with contextlib.ExitStack() as stack:
        peer, stream = Peer(stack, False), bytearray(record(np.zeros(8, np.uint8)))
        for offset in 40, 48:  # its size, and the length of its axis
            struct.pack_into("Q", stream, offset, 2**32 + 8)
        peer.write(stream)
        assert type(peer.port[0, 0, None, 0.0]) is Unfinished and peer.lane.is_broken


def spoil(rng, stream):
    for _ in range(rng.randrange(1, 4)):
        match rng.randrange(3):
            case 0:
                stream[rng.choice([0, 2, 3, rng.randrange(4, HEADER.size)])] = rng.choice([0, 1, 2, 3, 7, 15, 255])
            case 1:
                struct.pack_into("Q", stream, 8 * rng.randrange(1, 16), rng.choice(EXTREMES))
            case 2:
                del stream[rng.randrange(HEADER.size, len(stream) + 1) :]
    return stream


@MEDIA
def test_spoiled_records_write_only_to_out_and_give_only_whole_arrays(is_shared):
    rng, broken = random.Random(0), 0
    for _ in range(400):
        form = rng.choice([EAGER, *offers(is_shared)])
        first, x = np.arange(3), np.full((rng.randrange(9) if form == EAGER else 9000, 2), 5, np.float32)
        fenced = np.full((len(x) + 200, 2), 7, np.float32)
        with contextlib.ExitStack() as stack:
            peer = Peer(stack, is_shared)
            peer.write(record(first) + spoil(rng, bytearray(record(x, form))) + rng.randbytes(rng.choice([0, 300])))
            peer.data.shutdown(socket.SHUT_WR)  # so that no wait for the rest is long
            assert np.array_equal(peer.port[0, 0, None, 0.0], first)
            if is_shared and rng.random() < 0.2:
                peer.set(rng.choice([HEAD, TAIL, VERDICT]), rng.choice(EXTREMES))
            if rng.random() < 0.7:
                with contextlib.suppress(ValueError):  # numpy refuses some shapes that have no elements
                    got = peer.port[0, 0, rng.choice([None, fenced[100:-100]]), 0.0]
                    assert type(got) is Unfinished or got.nbytes <= 2**20
            peer.lane.collect(2**63)
            for _, _, _, dtype, axes, shape, payload in peer.lane.take_stash():
                assert len(payload) == ITEM_BYTES[dtype] * math.prod(shape[:axes]) < 65_536
            broken += peer.lane.is_broken
        assert (fenced[:100] == 7).all() and (fenced[-100:] == 7).all()
    assert broken > 50


@MEDIA
def test_spoiled_objects_each_become_one_message(is_shared):
    rng, failed = random.Random(0), 0
    for _ in range(200):
        payload = bytearray(pack((b"stream", b"buffer")))
        payload[rng.randrange(len(payload))] = rng.randrange(256)
        stream = bytearray(record(np.frombuffer(payload, np.uint8)[: rng.choice([0, 1, 5, 99])]))
        stream[1:4] = OBJECT, rng.randrange(256), 0  # the kind, the dtype and the number of axes
        with contextlib.ExitStack() as stack:
            peer = Peer(stack, is_shared)
            peer.write(stream * 2)
            taken = peer.port[0, 0, None, 0.0][Unfinished.RECEIVED]
            peer.lane.collect(2**63)
            [(_, _, kind, dtype, axes, shape, stashed)] = peer.lane.take_stash()
        assert taken == stashed and payload.startswith(taken)
        message = eager_message(-1, kind, dtype, shape[:axes], stashed)
        assert isinstance(message.body, bytes | tuple)
        if isinstance(message.outcome, Failure):
            failed += 1
            with pytest.raises(ValueError):
                message.outcome.get()
    assert 0 < failed < 200


@MEDIA
def test_a_sender_believes_no_impossible_count_and_no_verdict_on_another_offer(is_shared):
    rng, x = random.Random(0), np.zeros(RING_BYTES, np.uint8)
    for _ in range(50):
        with contextlib.ExitStack() as stack:
            peer = Peer(stack, is_shared)
            if is_shared:
                peer.set(WAY_BYTES + TAIL, rng.choice(EXTREMES))
                peer.set(WAY_BYTES + 256 + 8, 1)  # it refuses direct reads
            else:
                peer.verdicts.send(rng.randbytes(rng.randrange(1, 40)))
            assert type(peer.port.send(x, 0, 0, 0.001)) is Unfinished
            if is_shared:
                assert peer.lane.head <= 2 * RING_BYTES and peer.memory[STATE_BYTES : STATE_BYTES + 64] == bytes(64)
