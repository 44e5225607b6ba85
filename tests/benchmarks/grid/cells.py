"""What the grid measures. A cell is one work at one size, and a setting says on which ranks."""

import re
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20

GRID_WORKS = (
    "all_reduce_in_place",
    "all_reduce",
    "broadcast",
    "all_gatherv",
    "reduce_scatter",
    "all_to_allv",
    "sendrecv",
    "send_recv",
)
GRID_SIZES = (64, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
GRID_UNSIZED = ("barrier", "all_gather_dict")

SIZED = (*GRID_WORKS, "all_reduce_new", "reduce", "scan", "gatherv", "scatterv")
UNSIZED = (*GRID_UNSIZED, "all_reduce_number", "broadcast_dict", "send_recv_dict")


class Cell(NamedTuple):
    work: str
    nbytes: int = 0  # of the largest array that a rank passes
    dtype: str = "float32"  # numpy's, or with "torch." in front a tensor's
    op: str = "sum"

    @property
    def title(self):
        unusual = [getattr(self, name) for name in ("dtype", "op") if getattr(self, name) != self._field_defaults[name]]
        return ", ".join([self.work, *unusual])

    def __str__(self):
        return f"{self.title} {show_size(self.nbytes)}".strip()


class Setting(NamedTuple):
    ranks: int
    tcp: bool

    @classmethod
    def parse(cls, text):
        return cls(int(text.removeprefix("tcp") or 2), text.startswith("tcp"))

    def __str__(self):
        return f"{self.ranks} ranks, {'TCP' if self.tcp else 'one host'}"


def size(text):
    if not (match := re.fullmatch(r"(\d+)([KM]?)", text.upper())):
        raise ValueError(text)
    return int(match[1]) * {"": 1, "K": KIB, "M": MIB}[match[2]]


def show_size(nbytes):
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if nbytes and nbytes % unit == 0:
            return f"{nbytes // unit} {name}"
    return f"{nbytes:,} B" if nbytes else ""


def crossed(works, sizes, dtypes, op):
    sized = [Cell(work, nbytes, dtype, op) for work in works if work in SIZED for dtype in dtypes for nbytes in sizes]
    return sized + [Cell(work) for work in works if work in UNSIZED]


def _sample():
    """Every work at three sizes that the grid lacks, with the dtypes in turn, so that tuning for the grid shows."""
    sizes = ((8, 200, 1000, 12_344), (40_000, 100_008, 300_000), (700_000, 3_000_008, 7_000_000, 40_000_000))
    dtypes = ("float64", "int32", "bfloat16", "torch.float32", "int64", "float16", "uint8")
    for row, work in enumerate(SIZED):
        for column, choices in enumerate(sizes):
            turn = row * len(sizes) + column
            op = "max" if ("reduce" in work or work == "scan") and turn % 4 == 1 else "sum"
            yield Cell(work, choices[row % len(choices)], dtypes[turn % len(dtypes)], op)
    yield from (Cell(work) for work in UNSIZED if work not in GRID_UNSIZED)


SAMPLE = tuple(_sample())
