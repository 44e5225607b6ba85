"""The same operations on an InterGroup, and on an intercommunicator of mpi4py's. Both list their results."""

import math

import numpy as np
import pytest

import rpcdist
from tests.collectives.support import CHUNK, ThroughAio, around, assert_works, data

SIDES = [((1,), (0,)), ((2, 0), (1,)), ((3, 0), (1, 4, 2)), ((4,), (2, 1, 0))]
LENGTHS = [1, *around(CHUNK // 8), 3 * CHUNK // 8 + 1]


class Inputs:
    """One member's. Integers, since MPI may add in any order."""

    def __init__(self, me, local, remote, n):
        self.block = data(me, n, np.int64)
        self.rows = data(me, n + me, np.int64)
        self.parts = [data([me, to], n + to, np.int64) for to in remote]
        self.joined, self.counts = np.concatenate(self.parts), [n + to for to in remote]
        self.shared = data(me, n * math.lcm(len(local), len(remote)) + 1, np.int64)
        self.shares = [len(part) for part in np.array_split(self.shared, len(local))][::-1]


def each_case(me, size):
    for left, right in SIDES:
        if me in left + right and max(left + right) < size:
            yield left, right, *((left, right) if me in left else (right, left))


def with_rpcdist(form):
    world, results = rpcdist.world(), {}
    wrap = ThroughAio if form == "aio" else lambda group: group
    me = world.rank
    for left, right, local, remote in each_case(me, world.size):
        with wrap(world).intergroup(left, right) as inter:
            g = wrap(inter)
            found = results[left, right] = {"sizes": (g.rank, g.size, g.remote_size), "local": g.local.all_gather(me)}
            g.barrier()
            for n in LENGTHS:
                x = Inputs(me, local, remote, n)
                found["all_gather", n] = g.all_gather(x.rows)
                found["all_to_all", n] = g.all_to_all(x.parts)
                found["all_reduce", n] = g.all_reduce(x.block)
                found["reduce_scatter", n] = g.reduce_scatter(x.shared, counts=x.shares)
                found["all_gatherv", n] = g.all_gatherv(x.rows)
                found["all_to_allv", n] = g.all_to_allv(x.joined, x.counts)
                for root in (left[-1], right[0]):
                    gives, is_root = root in remote, root == me
                    found["broadcast", n, root] = g.broadcast(x.block if is_root else None, root)
                    found["gather", n, root] = g.gather(x.rows if gives else None, root)
                    found["scatter", n, root] = g.scatter(x.parts if is_root else None, root)
                    found["reduce", n, root] = g.reduce(x.block if gives else None, "max", root)
                    found["gatherv", n, root] = g.gatherv(x.rows if gives else None, root)
                    found["scatterv", n, root] = g.scatterv(*((x.joined, x.counts) if is_root else (None, None)), root)
                in_place = x.block.copy()
                found["in place", n] = g.all_reduce(in_place, out=in_place)
            for peer in remote:
                g.send((me, peer), peer, tag=3)
            found["messages"] = [g.recv(peer, tag=3) for peer in remote]
            with g.merge() as merged:
                found["merged"] = merged.all_gather(me)
                assert_works(merged)
            part = g.split(me % 2, -me)
            found["split"] = part and (part.rank, part.all_gather(me))
            if part:
                part.close()
            if me in (left[0], right[0]):
                other = left[0] + right[0] - me
                assert g.sendrecv(me, other, other) == other
                with g.subgroup([right[0], left[0]]) as pair, g.intergroup(left[:1], right[:1]) as facing:
                    assert (pair.all_gather(me), facing.all_gather(me)) == ([right[0], left[0]], [other])
            assert g.shrink() is inter
            assert not hasattr(inter, "scan") and not hasattr(inter.aio, "exscan")
            with pytest.raises(ValueError, match="on this side"):
                g.send(0, me)
    return results


def with_mpi4py():
    from mpi4py import MPI

    world, results = MPI.COMM_WORLD, {}
    me = world.rank

    def receive(call, counts):
        buffer = np.empty(sum(counts), np.int64)
        call(buffer)
        return buffer

    for left, right, local, remote in each_case(me, world.size):
        side = world.Create_group(world.group.Incl(list(local)))
        comm = side.Create_intercomm(0, world, remote[0], tag=SIDES.index((left, right)))
        found = results[left, right] = {"sizes": (comm.rank, comm.size, comm.remote_size), "local": side.allgather(me)}
        for n in LENGTHS:
            x = Inputs(me, local, remote, n)
            rows, parts = comm.allgather(len(x.rows)), comm.alltoall(x.counts)
            found["all_gather", n] = comm.allgather(x.rows)
            found["all_to_all", n] = comm.alltoall(x.parts)
            found["all_reduce", n] = receive(lambda b: comm.Allreduce(x.block, b), [n])
            found["reduce_scatter", n] = receive(
                lambda b: comm.Reduce_scatter(x.shared, b, x.shares), [x.shares[comm.rank]]
            )
            found["all_gatherv", n] = receive(lambda b: comm.Allgatherv(x.rows, [b, rows]), rows), rows
            found["all_to_allv", n] = receive(lambda b: comm.Alltoallv([x.joined, x.counts], [b, parts]), parts), parts
            for root in (left[-1], right[0]):
                if root == me:
                    found["broadcast", n, root] = x.block
                    comm.bcast(x.block, MPI.ROOT)
                    found["gather", n, root] = comm.gather(None, MPI.ROOT)
                    found["scatter", n, root] = comm.scatter(x.parts, MPI.ROOT)
                    found["reduce", n, root] = receive(lambda b: comm.Reduce(None, b, MPI.MAX, MPI.ROOT), [n])
                    found["gatherv", n, root] = receive(lambda b: comm.Gatherv(None, [b, rows], MPI.ROOT), rows), rows
                    found["scatterv", n, root] = comm.Scatterv([x.joined, x.counts], None, MPI.ROOT)
                    continue
                there = remote.index(root) if root in remote else MPI.PROC_NULL
                found["broadcast", n, root] = comm.bcast(None, there)
                found["gather", n, root] = comm.gather(x.rows, there)
                found["scatter", n, root] = comm.scatter(None, there)
                found["reduce", n, root] = comm.Reduce(x.block, None, MPI.MAX, there)
                found["gatherv", n, root] = comm.Gatherv(x.rows, None, there)
                scattered = receive(lambda b: comm.Scatterv(None, b, there), [n + me])
                found["scatterv", n, root] = scattered if root in remote else None
            found["in place", n] = found["all_reduce", n]
        sends = [comm.isend((me, peer), index, tag=3) for index, peer in enumerate(remote)]
        found["messages"] = [comm.recv(source=index, tag=3) for index in range(len(remote))]
        MPI.Request.waitall(sends)
        found["merged"] = comm.Merge(high=me in right).allgather(me)
        part = comm.Split(me % 2, -me)
        found["split"] = (part.rank, part.allgather(me)) if part else None
    return results
