"""What tests of calls run on the ranks: gates to hold handlers at, notes of what ran, and the log."""

import asyncio
import gc
import logging
import threading
import time

import rpcdist

PATIENCE = 30

notes = []
logged = []
_gates = {}


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.005)
    return found


def echo(value):
    return value


async def echo_async(value):
    await asyncio.sleep(0)
    return value


def throw(error):
    raise error


def note(what, *ignored):
    notes.append(what)


def notes_on(rank):
    return rpcdist.rpc_sync(rank, lambda: notes)


def await_note(rank, what):
    eventually(lambda: what in notes_on(rank))


def gate(name="gate"):
    return _gates.setdefault(name, threading.Event())


def open_gate(rank, name="gate"):
    async def open_it():  # needs no handler thread
        gate(name).set()

    rpcdist.rpc_sync(rank, open_it)


def at_gate(value=None, name="gate"):
    note("waiting")
    assert gate(name).wait(PATIENCE), "the gate never opened"
    return value


async def until_cancelled():
    note("waiting")
    try:
        await asyncio.sleep(PATIENCE)
    except asyncio.CancelledError:
        note("cancelled")
        raise


def stat(rank, name):
    return rpcdist.rpc_sync(rank, rpcdist.stats)[name]


class _Collector(logging.Handler):
    def emit(self, record):
        logged.append(self.format(record))


_collector = _Collector(logging.WARNING)


def collect_log():
    logging.getLogger().addHandler(_collector)


def take_log(*words):
    """Wait for a log entry with all these words, and count it as expected."""
    entry = eventually(lambda: next((entry for entry in logged if all(word in entry for word in words)), None))
    logged.remove(entry)
    return entry


def reset():
    for event in _gates.values():
        event.set()
    _gates.clear()
    notes.clear()
    logged.clear()


def leftovers():
    counts = rpcdist.stats()
    names = "calls_in_flight", "calls_being_served", "owned_rrefs", "held_rrefs"
    return {name: counts[name] for name in names if counts[name]}


def await_no_leftovers():
    deadline = time.monotonic() + PATIENCE
    while left := leftovers():
        assert time.monotonic() < deadline, f"left over: {left}"
        time.sleep(0.01)
        if leftovers():
            gc.collect()  # a test's frame and the exception that it caught keep each other
