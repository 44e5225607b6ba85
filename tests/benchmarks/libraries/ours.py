import uvloop

import rpcdist
from tests.benchmarks import timing
from tests.benchmarks.cases import IN_FLIGHT


class Collectives:
    def __init__(self):
        self.group = rpcdist.world()
        self.barrier = self.group.barrier

    def all_reduce(self, x):
        return lambda: self.group.all_reduce(x, out=x)

    def broadcast(self, x):
        return lambda: self.group.broadcast(x, out=x)

    def all_gatherv(self, x, out):
        return lambda: self.group.all_gatherv(x, out=out)


def small_call(case):
    return timing.time_call(case, lambda: rpcdist.rpc_sync(1, timing.add, (1, 2)), 3)


def many_calls(case):
    def batch():
        return rpcdist.wait_all([rpcdist.rpc_async(1, timing.add, (i, 2)) for i in range(IN_FLIGHT)])

    return timing.time_call(case, batch, list(range(2, IN_FLIGHT + 2)))


def awaited_call(case):
    return uvloop.run(timing.time_awaited(case, lambda: rpcdist.rpc_async(1, timing.add_later, (1, 2)), 3))


def fetch(case):
    return timing.time_call(case, lambda: rpcdist.remote(1, timing.add, (1, 2)).to_here(), 3)


def method_call(case):
    adder = rpcdist.remote(1, timing.Adder)
    return timing.time_call(case, lambda: adder.rpc_sync().add(1, 2), 3)


def array_call(case, make=timing.pattern):
    array = make(case.nbytes)
    return timing.time_call(case, lambda: rpcdist.rpc_sync(1, timing.ends, (array,)), timing.ends(array))


def tensor_call(case):
    return array_call(case, timing.kept_tensor)


def array_result(case):
    expected = timing.ends(timing.pattern(case.nbytes))
    return timing.time_call(case, lambda: timing.ends(rpcdist.rpc_sync(1, timing.kept_array, (case.nbytes,))), expected)


if __name__ == "__main__":
    with rpcdist.init_rpc() as agent:
        for case in timing.assigned():
            if hasattr(Collectives, case.work):
                timing.report(case, timing.time_collective(case, Collectives(), agent.rank))
            elif agent.rank == 0:
                timing.report(case, globals()[case.work](case))
