# Each section declares what one C file adds to the module.

# fold.c

def fold(op: int, out: object, inputs: tuple[object, ...], portable: bool = False, /) -> bool: ...

# simple.c

def dump_simple(obj: object, opcodes_for: object, context: object, /) -> list[bytes | memoryview] | None:
    """Return the stream and then its buffers. `opcodes_for(x, context)` pickles a function or class, or gives None."""

# simple_load.c

def load_simple(received: object, may_call: bool, /) -> object:
    """NotImplemented leaves it to pickle. Without `may_call`, so does a function, class, array or tensor in it."""

# ring.c

RING_BYTES: int

class Ring:
    """One end. One thread at a time may use it, and any may `shut` it. From then on it raises `error(argument)`.

    A method that must wait calls `wait`, which returns once `poll` is true, or raises.
    """

    def __new__(cls, descriptor: int, is_second: bool, may_spin: bool, error: type, argument: object, /) -> Ring: ...
    def send(self, wait: object, frame: bytes, /, *buffers: object) -> None: ...
    def receive(self, wait: object, limit: int, /) -> bytes: ...
    def receive_into(self, wait: object, /, *buffers: object) -> None: ...
    def poll(self, milliseconds: int, /) -> bool: ...
    def shut(self) -> None: ...
    def close(self) -> None: ...

# engine.c and engine_shortcut.c

class Call:
    def run(self, deadline: float, /) -> bool: ...
    def result(self) -> object: ...

class Engine:
    def __init__(
        self,
        size: int,
        me: int,
        shared_bytes: int,
        split_bytes: int,
        max_part_bytes: int,
        max_result_bytes: int,
        may_spin: bool,
        functions: tuple[object, ...],
        fail: object,
        traffic: object,
    ) -> None: ...
    def open_board(self, descriptor: int, is_first: bool, /) -> None: ...
    def open_mesh(self, sockets: list[int], /) -> None: ...
    def feed(self, member: int, data: bytes | memoryview, /) -> None: ...
    def begin(self, function: object, /, *arguments: object) -> Call | None: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...

def collective_shortcut(state: object, run: object, resume: object, /) -> object: ...
