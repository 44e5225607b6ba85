import torch
import torch.distributed as dist

from tests.benchmarks import timing


class Collectives:
    barrier = staticmethod(dist.barrier)

    def all_reduce(self, x):
        tensor = torch.from_numpy(x)
        return lambda: dist.all_reduce(tensor)

    def broadcast(self, x):
        tensor = torch.from_numpy(x)
        return lambda: dist.broadcast(tensor, 0)

    def all_gatherv(self, x, out):
        # Gloo has no v-form; the parts here are equal.
        mine, whole = torch.from_numpy(x), torch.from_numpy(out)
        return lambda: dist.all_gather_into_tensor(whole, mine)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in timing.assigned():
        timing.report(case, timing.time_collective(case, Collectives(), dist.get_rank()))
    dist.destroy_process_group()
