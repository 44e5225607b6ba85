"""The contents of one job's store. No socket or clock is touched here."""

import re

from rpcdist._coordinator.protocol.errors import Refused
from rpcdist._coordinator.protocol.limits import COUNTS, MAX_KEY_BYTES, MAX_KEYS, MAX_TOTAL_BYTES, MAX_VALUE_BYTES


class KeyValueStore:
    """Belongs to the coordinator's loop. A change that is refused leaves it as it was."""

    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}
        self.nbytes = 0

    def set(self, key: str, value: bytes) -> None:
        key_bytes, old = len(key.encode()), self.values.get(key)
        if key_bytes > MAX_KEY_BYTES or len(value) > MAX_VALUE_BYTES:
            raise Refused(f"A key has at most {MAX_KEY_BYTES} bytes, and a value at most {MAX_VALUE_BYTES}.")
        if old is None and len(self.values) >= MAX_KEYS:
            raise Refused(f"The store has its most keys, {MAX_KEYS}, and cannot take {key!r}: delete some.")
        nbytes = self.nbytes + len(value) + (key_bytes if old is None else -len(old))
        if nbytes > MAX_TOTAL_BYTES:
            raise Refused(f"The store holds at most {MAX_TOTAL_BYTES} bytes, and has no room for {key!r}: delete some.")
        self.values[key], self.nbytes = value, nbytes

    def add(self, key: str, amount: int) -> int:
        old = self.values.get(key, b"0")
        if not re.fullmatch(rb"[+-]?[0-9]{1,19}", old):
            raise Refused(f"Cannot add to {key!r}: its value, {old[:40]!r}, is not a whole number of 64 bits.")
        total = int(old) + amount
        if total not in COUNTS:
            raise Refused(f"Cannot add {amount} to {key!r}: the sum, {total}, does not fit in 64 bits.")
        self.set(key, b"%d" % total)
        return total

    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        if self.values.get(key) != expected:
            return False
        self.set(key, value)
        return True

    def delete(self, key: str) -> bool:
        if key not in self.values:
            return False
        self.nbytes -= len(key.encode()) + len(self.values.pop(key))
        return True
