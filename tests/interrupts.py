"""Ctrl-C at a chosen step, so that a test can try every one."""

import itertools
import sys


def is_interrupted(step, function, *args, **kwargs):
    """Call it, and raise KeyboardInterrupt where a signal could: at rpcdist's nth entry or return."""
    steps = itertools.count()

    def interrupt(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("rpcdist.")
        if is_ours and event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        function(*args, **kwargs)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False
