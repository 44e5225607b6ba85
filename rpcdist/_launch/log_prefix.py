"""Merges the output of several ranks into one stream, with each line prefixed by its rank."""

import re

_PIECES = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class LinePrefixer:
    """Turns what ranks wrote into what to show. One thread at a time may touch it.

    `print` writes a line in several pieces, so the end of the text is held until its line is whole. A carriage
    return counts as a line's end, which keeps progress bars moving.
    """

    def __init__(self) -> None:
        self._held: dict[int, bytearray] = {}
        self.line_rank: int | None = None  # the rank on whose line the cursor is
        self._returned = False  # whether the cursor is back at the start of that line

    def holds(self, rank: int) -> bool:
        return rank in self._held

    def feed(self, rank: int, data: bytes) -> bytes:
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        shown = self._add_prefixes(rank, bytes(self._held.pop(rank, b"")) + data[:end]) if end else b""
        if end < len(data):
            self._held.setdefault(rank, bytearray()).extend(data[end:])
        return shown

    def release(self, rank: int) -> bytes:
        """Show this rank's unfinished line. The rest continues it later, unless another rank writes first."""
        return self._add_prefixes(rank, bytes(self._held.pop(rank, b"")))

    def end_line(self) -> bytes:
        line_rank, self.line_rank = self.line_rank, None
        return b"" if line_rank is None else b"\n"

    def _add_prefixes(self, rank: int, text: bytes) -> bytes:
        shown: list[bytes] = []
        for piece in _PIECES.findall(text):
            if self.line_rank != rank:
                shown += self.end_line(), b"[rank %d] " % rank
            elif self._returned and piece != b"\n":
                shown.append(b"[rank %d] " % rank)
            shown.append(piece)
            self.line_rank = None if piece.endswith(b"\n") else rank
            self._returned = piece.endswith(b"\r")
        return b"".join(shown)
