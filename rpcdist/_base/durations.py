"""Times as users give them: seconds or a timedelta, None for the default, and inf for no limit."""

from datetime import timedelta
from numbers import Real
from typing import TypeAlias

Duration: TypeAlias = float | timedelta | None


def to_seconds(value: Duration, default: float, name: str = "timeout") -> float:
    if value is None:
        return default
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, float | int | Real) and not isinstance(value, bool):
        seconds = float(value)
    else:
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}")
    if not seconds >= 0:  # also catches NaN
        raise ValueError(f"{name} must be 0 or more (math.inf for no limit), not {value!r}")
    return seconds
