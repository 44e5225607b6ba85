"""Exceptions between workers: each is raised as its own class where that is possible, else as RemoteError."""

import builtins
import contextlib
import copyreg
import linecache
import re
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from types import FunctionType, TracebackType
from typing import Any, NamedTuple

from rpcdist._base.errors import RemoteError
from rpcdist._base.members import WorkerInfo
from rpcdist._wire.payload import EAGER_BYTES, Received, loads
from rpcdist._wire.serialize.pickler import dumps

_TEXT_LIMIT = 8000
_MOST_CAUSES = 16
_PRIVATE_MODULE = re.compile(r"rpcdist(\.\w+)*\._")
_FRAME_WITHOUT_CODE = re.compile(r'^  File "(.+)", line (\d+), in .*$(?!\n    )', re.MULTILINE)


class RemoteTraceback(NamedTuple):
    """An exception as text, which arrives even when its pickle does not."""

    type_name: str
    message: str
    traceback: str
    # The `__cause__` chain, nearest first: type name, message and pickle. Each is pickled apart, so it fails alone.
    causes: Sequence[tuple[str, str, Received | None]] = ()


def _clip(text: str) -> str:
    half = _TEXT_LIMIT // 2
    return text if len(text) <= _TEXT_LIMIT else f"{text[:half]}\n[...]\n{text[-half:]}"


def _heading(worker: WorkerInfo) -> str:
    return f"\nRaised on {worker}:\n"


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, which fails for a frozen exception or one with an odd `__getattr__`."""
    with contextlib.suppress(Exception):
        vars(error).setdefault("__notes__", []).append(note)


def describe(error: BaseException, here: WorkerInfo | None = None) -> RemoteTraceback:
    """Return an exception as text, however broken its methods are. The traceback starts at the user's first frame.

    An exception that was raised `here` earlier, and is only being passed on, keeps the traceback that it had.
    """
    name, message = _public_class(type(error)).__qualname__, _message_of(error)
    frames = _field(error, "__traceback__")
    while frames and _PRIVATE_MODULE.match(str(frames.tb_frame.f_globals.get("__name__"))):
        frames = frames.tb_next
    try:
        text = _format(error, frames, here)
    except BaseException:
        text = f"Traceback (most recent call last):\n{''.join(traceback.format_tb(frames))}{name}: {message}"
    return RemoteTraceback(name, message, _clip(text))


def with_causes(remote: RemoteTraceback, error: BaseException, same_script: bool) -> RemoteTraceback:
    """Add the error's causes. They travel in the frame, so one that is large or holds a reference goes as text."""
    causes, room = [], EAGER_BYTES
    for cause in _causes_of(error):
        pickled = None
        with contextlib.suppress(BaseException):
            payload = dumps(serialize_exception(cause), same_script)
            if payload.nbytes <= room and not payload.handles:
                pickled, room = payload.eager(), room - payload.nbytes
        causes.append((_public_class(type(cause)).__qualname__, _message_of(cause), pickled))
    return remote._replace(causes=causes)


def _field(error: BaseException, name: str) -> Any:
    """Read what the interpreter stored, whatever the class overrides."""
    return vars(BaseException)[name].__get__(error)


def _causes_of(error: BaseException) -> Iterator[BaseException]:
    seen = {id(error)}
    while (error := _field(error, "__cause__")) is not None and id(error) not in seen and len(seen) <= _MOST_CAUSES:
        seen.add(id(error))
        yield error


def _message_of(error: BaseException) -> str:
    try:
        return _clip(str.__str__(str(error)))
    except BaseException:
        return "<str() failed>"


def _public_class(kind: type) -> type:
    return next(base for base in kind.__mro__ if not _PRIVATE_MODULE.match(str(base.__module__)))


def _format(error: BaseException, frames: TracebackType | None, here: WorkerInfo | None) -> str:
    notes: list[str] = getattr(error, "__notes__", [])
    if here and not frames and len(notes) == 1 and notes[0].startswith(_heading(here)):
        return notes[0].removeprefix(_heading(here))
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    for kind in map(type, (error, error.__context__, *_causes_of(error))):
        if (public := _public_class(kind)) is not kind:
            shown = f"{public.__module__}.{public.__qualname__}".removeprefix("builtins.")
            text = text.replace(f"{kind.__module__}.{kind.__qualname__}", shown)
    return text


def serialize_exception(error: BaseException) -> Any:
    """Return what to pickle so that the receiver gets `error`, or None if it must get a RemoteError."""
    if not isinstance(error, Exception) or isinstance(error, StopIteration | StopAsyncIteration):
        return None  # these would end the caller's process, task or iteration
    return error if _pickles_itself(type(error)) else _Rebuilt(error)


def _pickles_itself(kind: type) -> bool:
    """Whether the class has a reducer of its own, or native state that only its own constructor can set up."""
    if kind in copyreg.dispatch_table:
        return True
    for base in kind.__mro__:
        if getattr(builtins, base.__name__, None) is not base:
            own = vars(base)
            if "__reduce__" in own or "__reduce_ex__" in own:
                return True
            if any(type(own.get(name)) is type(getattr(object, name)) for name in ("__new__", "__init__")):
                return True
    return False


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
    # The `__setstate__` that a dataclass generates takes a list, not the attributes.
    if attributes and isinstance(kind.__setstate__, FunctionType) and not is_dataclass(kind):
        error.__setstate__(attributes)
    else:
        for name, value in attributes.items():
            object.__setattr__(error, name, value)
    return error


def _add_code(frame: re.Match[str]) -> str:
    """A function that travelled by value, as from a notebook's cell, has its source only at the caller."""
    code = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}\n    {code}" if code else frame[0]


def deserialize_exception(error: Exception | None, remote: RemoteTraceback, worker: WorkerInfo) -> Exception:
    """Return the exception to raise for one that `worker` raised. `error` is its unpickled form, or None."""
    type_name, message, text, causes = remote
    text = _FRAME_WITHOUT_CODE.sub(_add_code, text)

    def stand_in(type_name: str, message: str) -> Exception:
        return RemoteError(f"{type_name}: {message}", type_name=type_name, worker=worker, remote_traceback=text)

    raised = last = stand_in(type_name, message) if error is None else error
    # This replaces the notes of earlier hops, which are in the text. It works on frozen dataclasses too.
    with contextlib.suppress(Exception):
        object.__setattr__(raised, "__notes__", [_heading(worker) + text])
    for type_name, message, pickled in causes:
        cause = load_exception(pickled) if pickled else None
        if cause is None:
            cause = stand_in(type_name, message)
        vars(BaseException)["__cause__"].__set__(last, cause)
        last = cause
    return raised


def load_exception(received: Received, handles: Sequence[Any] = ()) -> Exception | None:
    """Unpickle what `serialize_exception` returned. None means that only its text can be had."""
    try:
        error = loads(received, handles)
    except Exception:
        return None
    return error if isinstance(error, Exception) else None
