"""Interrupts rpcdist at a chosen step, so that a test can try every one.

A step is the entry to one of rpcdist's functions, or the return of a C function that it called: the places where
Python runs a signal handler. `sweep` takes an *interruption*, such as `ctrl_c`, `finalizer(f)` or `handler(f)`.
"""

import gc
import itertools
import signal
import sys


def at_step(step, interruption, function, *args, **kwargs):
    """Call the function, with `interruption()` at its nth step on this thread. False if it had no such step."""
    steps, reached, failures = itertools.count(), [], []

    def profile(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("rpcdist.")
        if is_ours and event in ("call", "c_return") and next(steps) == step:
            reached.append(True)
            try:
                interruption()
            except Exception as error:  # rpcdist might catch it
                failures.append(error)

    try:
        sys.setprofile(profile)
        function(*args, **kwargs)
    except KeyboardInterrupt:
        if not reached:
            raise
    finally:
        sys.setprofile(None)
    if failures:
        raise failures[0]
    return bool(reached)


def is_interrupted(step, function, *args, **kwargs):
    """Call it with Ctrl-C at its nth step. False if it had no such step."""
    return at_step(step, ctrl_c, function, *args, **kwargs)


def sweep(interruption, prepare, check, stride=1):
    """Interrupt an operation at each step in turn, or at every nth.

    `prepare()` returns the operation, a function without arguments. `check()` runs after each try.
    """
    for step in itertools.count(0, stride):
        try:
            reached = at_step(step, interruption, prepare())
            check()
        except BaseException as error:
            error.add_note(f"The interruption came at step {step}.")
            raise
        if not reached:
            assert step, "the operation never entered rpcdist"
            break


def ctrl_c():
    raise KeyboardInterrupt


def finalizer(action):
    """An interruption in which the cycle collector runs `action`."""

    def interruption():
        failures = []

        class Garbage:
            def __del__(self):
                try:
                    action()
                except Exception as error:
                    failures.append(error)

        was_enabled = gc.isenabled()
        gc.disable()  # so that the garbage is still young when it is collected
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        gc.collect(0)
        if was_enabled:
            gc.enable()
        if failures:
            raise failures[0]

    return interruption


def handler(action):
    """An interruption in which a signal handler runs `action`. Use it on the main thread."""

    def interruption():
        before = signal.signal(signal.SIGUSR1, lambda *_: action())
        try:
            signal.raise_signal(signal.SIGUSR1)
        finally:
            signal.signal(signal.SIGUSR1, before)

    return interruption
