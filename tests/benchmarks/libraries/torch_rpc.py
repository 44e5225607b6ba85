import torch
from torch.distributed import rpc

from tests.benchmarks import timing
from tests.benchmarks.cases import IN_FLIGHT


def small_call(case):
    return timing.time_call(case, lambda: rpc.rpc_sync(1, timing.add, (1, 2)), 3)


def many_calls(case):
    def batch():
        return torch.futures.wait_all([rpc.rpc_async(1, timing.add, (i, 2)) for i in range(IN_FLIGHT)])

    return timing.time_call(case, batch, list(range(2, IN_FLIGHT + 2)))


def fetch(case):
    return timing.time_call(case, lambda: rpc.remote(1, timing.add, (1, 2)).to_here(), 3)


def method_call(case):
    adder = rpc.remote(1, timing.Adder)
    return timing.time_call(case, lambda: adder.rpc_sync().add(1, 2), 3)


def array_call(case):
    tensor = torch.from_numpy(timing.pattern(case.nbytes))
    return timing.time_call(case, lambda: rpc.rpc_sync(1, timing.ends, (tensor,)), timing.ends(tensor))


tensor_call = array_call


def array_result(case):
    expected = timing.ends(timing.pattern(case.nbytes))
    return timing.time_call(case, lambda: timing.ends(rpc.rpc_sync(1, timing.kept_tensor, (case.nbytes,))), expected)


if __name__ == "__main__":
    rpc.init_rpc(f"worker{timing.rank()}", rank=timing.rank(), world_size=2)
    if timing.rank() == 0:
        for case in timing.assigned():
            timing.report(case, globals()[case.work](case))
    rpc.shutdown()
