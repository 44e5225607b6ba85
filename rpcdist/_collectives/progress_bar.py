"""The `progress=` of an operation: a tqdm bar, or the user's function of bytes done and bytes in all."""

import logging
from collections.abc import Callable
from typing import Any, TypeAlias

logger = logging.getLogger("rpcdist")

ProgressArgument: TypeAlias = bool | Callable[[int, int], object] | None


class Progress:
    """Counts the bytes that this member sends and receives. One thread at a time may touch it."""

    def __init__(self, argument: ProgressArgument, title: str) -> None:
        if not isinstance(argument, bool) and not callable(argument):
            raise TypeError(f"progress must be True or a function of (done, total), not {argument!r}")
        self._report = argument if callable(argument) else self._draw
        self._title = title
        self._bar: Any = None
        self._done = self._total = 0

    def start(self, total: int) -> None:
        self._done, self._total = 0, total
        if total:
            self.advance(0)

    def finish(self, nbytes: int) -> None:
        """If nothing was streamed, report the `nbytes` that went eagerly. A total is never 0."""
        if not self._total:
            self._total = max(nbytes, 1)
            self.advance(self._total)

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        try:
            self._report(self._done, self._total)
        except Exception:  # the other members are in mid-transfer, so the operation goes on
            logger.exception("The progress function of %s failed, and is not called again", self._title)
            self._report = lambda done, total: None

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw(self, done: int, total: int) -> None:
        if self._bar is None:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc=self._title, total=total, unit="B", unit_scale=True, unit_divisor=1024)
        self._bar.update(done - self._bar.n)
