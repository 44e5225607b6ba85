"""What is measured, and against whom."""

from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20
IN_FLIGHT = 2000


@dataclass(frozen=True)
class Case:
    title: str
    work: str  # the function that each library's module has for it
    peers: tuple[str, ...]
    repeats: int
    nbytes: int = 0
    ranks: int = 2
    tcp: bool = False
    calls: int = 1  # the time is divided by this

    @property
    def copies_directly(self):
        """Whether RPCDIST_DIRECT_COPY matters to it."""
        return self.nbytes >= 4 * MIB and (self.tcp or self.work != "all_reduce")


_TORCH = ("torch_rpc",)
_BOTH = ("open_mpi", "gloo")


def _collective(work, nbytes, repeats, *, ranks=2, tcp=False):
    size = f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"
    title = f"`{work}` {size}" + ", TCP only" * tcp + f", {ranks} ranks" * (ranks != 2)
    return Case(title, work, _BOTH, repeats, nbytes, ranks, tcp)


CASES = [
    Case("`rpc_sync` of a small function", "small_call", _TORCH, 3000),
    Case("2,000 `rpc_async` in flight, per call", "many_calls", _TORCH, 5, calls=IN_FLIGHT),
    Case("`await rpc_async` of a coroutine", "awaited_call", ("grpc_aio",), 1500),
    Case("`remote(...).to_here()`", "fetch", _TORCH, 1500),
    Case("`rref.rpc_sync().method()`", "method_call", _TORCH, 1000),
    Case("Array argument, 64 KiB", "array_call", _TORCH, 1000, 64 * KIB),
    Case("Array argument, 1 MiB", "array_call", _TORCH, 300, MIB),
    Case("Array argument, 64 MiB", "array_call", _TORCH, 10, 64 * MIB),
    Case("Array argument, 512 MiB", "array_call", _TORCH, 3, 512 * MIB),
    Case("Tensor argument, 4 KiB", "tensor_call", _TORCH, 1000, 4 * KIB),
    Case("Tensor argument, 64 KiB", "tensor_call", _TORCH, 1000, 64 * KIB),
    Case("Tensor argument, 1 MiB", "tensor_call", _TORCH, 300, MIB),
    Case("Array result, 256 KiB", "array_result", _TORCH, 500, 256 * KIB),
    *(
        case
        for tcp in (False, True)
        for case in (
            _collective("all_reduce", 4 * KIB, 1000, tcp=tcp),
            _collective("all_reduce", 64 * MIB, 10, tcp=tcp),
            _collective("all_reduce", 512 * MIB, 3, tcp=tcp),
            _collective("broadcast", 512 * MIB, 3, tcp=tcp),
            _collective("all_gatherv", 512 * MIB, 3, tcp=tcp),
        )
    ),
    _collective("all_reduce", 64 * MIB, 5, ranks=4),
    Case("Copy 512 MiB in memory", "copy", ("bare",), 3, 512 * MIB),
    Case("Send 512 MiB over a bare TCP socket", "stream", ("bare",), 3, 512 * MIB),
    Case("Round trip of one byte over a bare TCP socket", "ping", ("bare",), 3000),
]
