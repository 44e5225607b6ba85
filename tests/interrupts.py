"""Ctrl-C at a chosen step, so that a test can try every one."""

import itertools
import sys


def is_interrupted(step, function, *args, **kwargs):
    """Call it, and raise KeyboardInterrupt where a signal could: at the nth entry to or return from a function."""
    steps = itertools.count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        function(*args, **kwargs)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False
