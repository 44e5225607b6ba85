import asyncio

from rpcdist._coordinator.server.registry import Registry

from .requests import joiner


async def test_a_large_job_needs_few_updates_per_member():
    size = 300
    registry = Registry(None, max_jobs=1)
    updates = []
    started = asyncio.Barrier(size + 1)

    async def write(update):
        updates.append(update)
        if update.HasField("roster"):
            await started.wait()

    async with asyncio.TaskGroup() as streams:
        for rank in range(size):
            request = joiner(rank, size)
            stream = registry.admit("job", request)
            streams.create_task(stream.serve(request.member.seat, write, with_roster=True))
            await asyncio.sleep(0)
        await started.wait()
        registry.stop()
    starts = [update for update in updates if update.HasField("roster")]
    assert len(starts) == size and len(set(map(id, starts))) == 1  # one copy of the roster serves all
    assert len(updates) < 20 * size
