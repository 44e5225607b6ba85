from mpi4py import MPI

from tests.benchmarks import timing

COMM = MPI.COMM_WORLD


class Collectives:
    barrier = COMM.Barrier

    def all_reduce(self, x):
        return lambda: COMM.Allreduce(MPI.IN_PLACE, x)

    def broadcast(self, x):
        return lambda: COMM.Bcast(x, 0)

    def all_gatherv(self, x, out):
        whole = (out, [len(x)] * COMM.size)
        return lambda: COMM.Allgatherv(x, whole)


if __name__ == "__main__":
    for case in timing.assigned():
        timing.report(case, timing.time_collective(case, Collectives(), COMM.rank))
