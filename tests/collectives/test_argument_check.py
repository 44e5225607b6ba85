"""The comparison of call signatures, without sockets."""

import pytest

from rpcdist._collectives.comm.argument_check import CallSignature, agree

SIZE = 256


class Counted(int):
    comparisons = 0
    __hash__ = int.__hash__

    def __eq__(self, other):
        Counted.comparisons += 1
        return int(self) == int(other)


def naming_every_rank(last=SIZE - 1):
    ranks = tuple(map(Counted, [*range(SIZE - 1), last]))
    return CallSignature("subgroup", {"world ranks": ranks}, {"counts": ranks})


@pytest.mark.parametrize("order", [range(SIZE), sorted(range(SIZE), key=lambda rank: rank % 7)])
def test_signatures_that_name_every_rank_are_compared_once_for_each_frame(order):
    """A leader has its own signature, and then a frame of each power of two, whose equal items are one object."""
    frames = [naming_every_rank() for _ in range(SIZE.bit_length())]
    signatures = {rank: frames[rank.bit_length()] for rank in range(SIZE)}
    Counted.comparisons = 0
    assert agree(signatures, [order])
    assert Counted.comparisons <= 2 * len(frames) * SIZE


@pytest.mark.parametrize("odd", [0, 100, SIZE - 1])
def test_one_member_that_differs_is_found(odd):
    same, other = naming_every_rank(), naming_every_rank(SIZE)
    signatures = dict.fromkeys(range(SIZE), same)
    assert not agree(signatures | {odd: same._replace(arguments=other.arguments)}, [])
    signatures[odd] = same._replace(data_format=other.data_format)
    assert not agree(signatures, [range(SIZE)])
    assert agree(signatures, [[odd], [rank for rank in range(SIZE) if rank != odd]])
