"""Whole workers that wait for each other, and ask the coordinator who is missing."""

import ctypes
import os
import queue
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import rpcdist
from rpcdist._api import current
from rpcdist._collectives import watchdog
from rpcdist.testing import Ranks
from tests.collectives.test_groups import log_records

from .processes import TIMEOUT

IN_SHUTDOWN = r"worker2 .* is in shutdown\(\)"


def wait_for_idle_answers(count, rank):
    """Return once `count` straggler queries of this worker have found `rank` idle in shutdown."""
    dog, answers = current.get()._watchdog, queue.SimpleQueue()
    on_answer = dog._on_answer

    def record(overdue, flushed, found):
        on_answer(overdue, flushed, found)
        if not isinstance(found, str) and rank in found.idle_calls:
            answers.put(found)

    with mock.patch.object(dog, "_on_answer", record):
        for _ in range(count):
            answers.get(timeout=TIMEOUT)


@pytest.mark.slow
def test_a_member_in_shutdown_is_found_after_a_failover_even_if_it_never_made_the_group():
    def check():
        world = rpcdist.world()
        if world.rank == 0:
            return rpcdist.shutdown(graceful=False)
        if world.rank == 1:
            with pytest.raises(rpcdist.WorkerLostError):
                world.recv(0)
            for future in (world.aio.recv(2), world.aio.subgroup([1, 2])):
                with pytest.raises(rpcdist.GroupBrokenError, match=IN_SHUTDOWN):
                    future.wait()
        return rpcdist.shutdown()

    with Ranks(3) as ranks:
        ranks.run(check)


@pytest.mark.slow
def test_a_member_that_finished_and_closed_the_group_is_not_absent():
    def check():
        world = rpcdist.world()
        with world.split(0) as group:
            group.barrier()
            key = group._state.comm.id, 0
        if world.rank == 0:
            # These stand for a slow end of that barrier, and for a group that the other member never made.
            reasons = queue.SimpleQueue()
            finished = watchdog.Wait(key, [0, 1], lambda _: reasons.put("finished"))
            unknown = watchdog.Wait((b"unknown", 0), [0, 1], lambda _: reasons.put("unknown"))
            dog = current.get()._watchdog
            dog.sources.append(mock.Mock(watched=lambda: [finished, unknown], is_engaged=lambda _: False))
            dog.notice()
            assert [reasons.get(timeout=TIMEOUT) for _ in range(2)] == ["unknown"] * 2
            dog.sources.pop()
        rpcdist.shutdown()

    with Ranks(2) as ranks:
        ranks.run(check)


@pytest.mark.slow
def test_a_message_that_the_coordinators_answer_overtakes_is_still_received():
    def check():
        world = rpcdist.world()
        world.barrier()
        if world.rank == 1:
            # A congested control channel: its frames stay in order, but arrive only after the key "open" is set.
            transport, store = current.get()._transport, rpcdist.store()
            post = transport.post
            with ThreadPoolExecutor(1) as channel:
                channel.submit(store.get, "open")
                transport.post = lambda *frame: channel.submit(post, *frame)
                world.send("late", 0)
                rpcdist.shutdown()
        else:
            receiving = world.aio.recv(1)
            wait_for_idle_answers(3, rank=1)
            rpcdist.store().set("open", "")
            assert receiving.wait() == "late"
            rpcdist.shutdown()

    with Ranks(2) as ranks:
        ranks.run(check)


def test_a_coordinator_that_holds_the_gil_is_named_as_the_straggler(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")

    def check():
        world, pipe = rpcdist.world(), os.open(fifo, os.O_RDWR)
        if world.rank == 0:
            libc = ctypes.PyDLL(None)  # whose calls keep the GIL
            libc.read(pipe, ctypes.create_string_buffer(1), 1)
            world.barrier()
        else:
            with mock.patch.multiple(watchdog, WARN_SECONDS=0.1, _ANSWER_SECONDS=0.5), log_records() as records:
                waiting = world.aio.barrier()
                text = records.get(timeout=TIMEOUT).message
            os.write(pipe, b"x")
            waiting.wait()
            assert text.endswith("Not answering: worker0 (rank 0).")
        os.close(pipe)

    with Ranks(2) as ranks:
        ranks.run(check)


@pytest.mark.slow
def test_a_member_that_holds_the_gil_for_a_moment_is_asked_again():
    def check():
        world, store = rpcdist.world(), rpcdist.store()
        world.barrier()
        if world.rank == 1:
            ctypes.PyDLL(None).sleep(2)  # its calls keep the GIL
            store.get("logged")
            world.barrier()
        else:
            with mock.patch.multiple(watchdog, WARN_SECONDS=0.1, _ANSWER_SECONDS=30), log_records() as records:
                waiting = world.aio.barrier()
                text = records.get(timeout=TIMEOUT).message
            store.set("logged", "")
            waiting.wait()
            assert text.endswith("Not arrived: worker1 (rank 1).")

    with Ranks(2) as ranks:
        ranks.run(check)
