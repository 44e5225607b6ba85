import asyncio

from rpcdist._coordinator.server.straggler_query import StragglerQuery
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

from .requests import joiner


async def test_waiters_share_a_round_but_never_one_that_began_before_they_asked():
    job = Job("job", joiner(0, 3), embedded=False)
    for rank in (1, 2):
        job.admit(joiner(rank, 3))
    query, rounds = StragglerQuery(job), asyncio.Queue()

    def ask(number, *ranks):
        operation = pb.Operation(group=b"g", number=number, ranks=ranks)
        return asyncio.create_task(query.ask([operation], lambda: rounds.put_nowait(query.operations)))

    def answer(rank, number, **fields):
        query.answer(pb.AnswerRollCallRequest(seat=job.members[rank].seat, roll_call=number, **fields))

    early = [ask(7, 1 + i % 2) for i in range(50)]
    assert [(op.number, sorted(op.ranks)) for op in await rounds.get()] == [(7, [1, 2])]
    late = [ask(-1, 0) for _ in range(50)]
    early.pop(0).cancel()  # which must not end the others' round
    answer(0, 1)
    answer(1, 1)
    answer(2, 1, not_entered=[0, 99], idle_calls=0)
    for found in await asyncio.gather(*early):
        assert (found.absent, found.silent, found.idle_calls) == ({(b"g", 7): [2]}, [], {2: 0})

    assert [op.number for op in await rounds.get()] == [-1]
    answer(0, 1, not_entered=[0])  # too late, and about another operation
    answer(1, 2)
    answer(2, 2)
    for found in await asyncio.gather(*late):
        assert (found.absent, found.silent, found.idle_calls) == ({(b"g", -1): []}, [0], {})
    assert query.number == 2 and rounds.empty()
