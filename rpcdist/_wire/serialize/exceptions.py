"""Exceptions between workers: each is raised as its own class where that is possible, else as RemoteError."""

import linecache
import re
import traceback
from types import FunctionType
from typing import Any, NamedTuple

from rpcdist._base.errors import RemoteError
from rpcdist._base.members import WorkerInfo

_TEXT_LIMIT = 8000
_FRAME_WITHOUT_CODE = re.compile(r'^  File "(.+)", line (\d+), in .*$(?!\n    )', re.MULTILINE)


class RemoteTraceback(NamedTuple):
    """An exception as text, which arrives even when its pickle does not."""

    type_name: str
    message: str
    traceback: str


def _clip(text: str) -> str:
    half = _TEXT_LIMIT // 2
    return text if len(text) <= _TEXT_LIMIT else f"{text[:half]}\n[...]\n{text[-half:]}"


def _heading(worker: WorkerInfo) -> str:
    return f"\nRaised on {worker}:\n"


def describe(error: BaseException, here: WorkerInfo | None = None) -> RemoteTraceback:
    """Return an exception as text. The traceback starts at the first frame that is not the library's.

    An exception that was raised `here` earlier, and is only being passed on, keeps the traceback that it had.
    """
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("rpcdist._"):
        frames = frames.tb_next
    try:
        message = str(error)
    except Exception:
        message = "<str() failed>"
    notes: list[str] = getattr(error, "__notes__", [])
    if here and not frames and len(notes) == 1 and notes[0].startswith(_heading(here)):
        text = notes[0].removeprefix(_heading(here))
    else:
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return RemoteTraceback(type(error).__qualname__, _clip(message), _clip(text))


def serialize_exception(error: BaseException) -> Any:
    """Return what to pickle so that the receiver gets `error`, or None if it must get a RemoteError."""
    if not isinstance(error, Exception) or isinstance(error, StopIteration | StopAsyncIteration):
        return None  # these would end the caller's process, task or iteration
    reducers = type(error).__reduce__, type(error).__reduce_ex__
    has_own_reducer = any(isinstance(reducer, FunctionType) for reducer in reducers)
    return error if has_own_reducer else _Rebuilt(error)


class _Rebuilt:
    """Pickles as an exception, without running its class's `__init__` again.

    Plain pickle passes `args` back to `__init__`, which fails or garbles the message when the two differ.
    """

    def __init__(self, error: Exception) -> None:
        reduced: Any = error.__reduce__()
        _, self._args, *state = reduced
        if isinstance(error, ExceptionGroup):
            self._args = error.message, [serialize_exception(member) or member for member in error.exceptions]
        self._kind = type(error)
        attributes = dict(state[0] or {}) if state else {}
        slots = object.__getstate__(error)
        if isinstance(slots, tuple):
            attributes.update(slots[1])
        if isinstance(error, AttributeError | NameError):
            attributes["name"] = error.name
        self._attributes = attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._kind, self._args, self._attributes)


def _rebuild(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    builtin: Any = kind
    while builtin.__module__ != "builtins":
        builtin = builtin.__base__
    error: Exception = builtin.__new__(kind, *args)
    builtin.__init__(error, *args)
    for name, value in attributes.items():
        object.__setattr__(error, name, value)
    return error


def _add_code(frame: re.Match[str]) -> str:
    """A function that travelled by value, as from a notebook's cell, has its source only at the caller."""
    code = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}\n    {code}" if code else frame[0]


def deserialize_exception(error: object, remote: RemoteTraceback, worker: WorkerInfo) -> Exception:
    """Return the exception to raise for one that `worker` raised. `error` is its unpickled form, or None."""
    type_name, message, text = remote
    text = _FRAME_WITHOUT_CODE.sub(_add_code, text)
    if not isinstance(error, Exception):
        error = RemoteError(f"{type_name}: {message}", type_name=type_name, worker=worker, remote_traceback=text)
    # This replaces the notes of earlier hops, which are in the text. It works on frozen dataclasses too.
    object.__setattr__(error, "__notes__", [_heading(worker) + text])
    return error
