"""Distributed reference counting, as two state machines that touch no socket, thread or value.

Each copy of a reference has a unique *token*, and the owner keeps the set of a value's tokens. Whoever
forwards a copy sends the owner the new token (GRANT), and a holder that lets go sends its own (DROP). Both
*toggle* the token, so a DROP may overtake another worker's GRANT. A worker's GRANT precedes its own DROP on
its link, so the set cannot be empty while a copy lives. An empty set frees the value.

A worker may die with a GRANT unsent. So an owner that sees a token of the lost *audits* the survivors: each
lists the tokens it holds that the lost minted. When all have answered, the tokens that the lost held go.
"""

import itertools
from collections.abc import Collection, Iterable
from typing import TypeAlias

ValueId: TypeAlias = tuple[int, int]  # the creator's rank, a serial
Token: TypeAlias = tuple[int, int, int]  # the minter's rank, a serial, the holder's rank


def first_token(value: ValueId) -> Token:
    creator, serial = value
    return creator, serial, creator


class Wallet:
    """The tokens that one worker holds. Not thread-safe."""

    def __init__(self, rank: int) -> None:
        self.held: dict[Token, tuple[int, ValueId]] = {}  # token -> the owner's rank, the value
        self._rank = rank
        self._serials = itertools.count()

    def create(self, owner: int) -> ValueId:
        value = self._rank, next(self._serials)
        self.held[first_token(value)] = owner, value
        return value

    def mint(self, holder: int) -> Token:
        return self._rank, next(self._serials), holder

    def minted_by(self, lost: Collection[int], owner: int) -> list[tuple[ValueId, Token]]:
        return [(value, token) for token, (at, value) in self.held.items() if at == owner and token[0] in lost]


class Ledger:
    """The tokens of the values that one worker owns. Not thread-safe.

    After each change, the caller empties `named` and `freed`, and asks `start_audit`.
    """

    def __init__(self, world_size: int) -> None:
        self.tokens: dict[ValueId, set[Token]] = {}
        self.named: list[ValueId] = []
        self.freed: list[ValueId] = []
        self.lost: frozenset[int] = frozenset()
        self._world_size = world_size
        self._tainted = False
        self._awaited: set[int] | None = None  # who has yet to answer the audit of this `lost`, if there is one

    def name(self, value: ValueId) -> set[Token]:
        """The first message that names a value, whichever it is, enters it with its creator's token."""
        tokens = self.tokens.get(value)
        if tokens is None:
            tokens = self.tokens[value] = {first_token(value)}
            self.named.append(value)
            self._tainted |= value[0] in self.lost
        return tokens

    def toggle(self, value: ValueId, token: Token) -> None:
        tokens = self.name(value)
        tokens ^= {token}
        self._tainted |= self._is_tainted(token)
        if not tokens:
            self._free(value)

    def lose(self, lost: Iterable[int]) -> None:
        """From now on the caller must refuse the messages of these workers."""
        if not self.lost.issuperset(lost):
            self.lost = self.lost.union(lost)
            self._awaited = None
            self._tainted = any(self._is_tainted(token) for tokens in self.tokens.values() for token in tokens)

    def start_audit(self) -> list[int]:
        """The workers to ask now, this one too."""
        if not self._tainted or self._awaited is not None:
            return []
        self._awaited = set(range(self._world_size)) - self.lost
        return sorted(self._awaited)

    def take_answer(self, holder: int, lost: Collection[int], held: Iterable[tuple[ValueId, Token]]) -> None:
        """`lost` is whom the holder knew to be lost; the caller has passed them to `lose`."""
        if self._awaited is None or holder not in self._awaited or self.lost != frozenset(lost):
            return  # it answers an earlier audit
        self._awaited.remove(holder)
        for tokens in self.tokens.values():
            tokens -= {token for token in tokens if token[2] == holder and token[0] in self.lost}
        for value, token in held:
            self.name(value).add(token)
        for value, tokens in list(self.tokens.items()):
            if not self._awaited:
                tokens -= {token for token in tokens if token[2] in self.lost}
            if not tokens:
                self._free(value)

    def _is_tainted(self, token: Token) -> bool:
        return token[0] in self.lost or token[2] in self.lost

    def _free(self, value: ValueId) -> None:
        del self.tokens[value]
        self.freed.append(value)
