"""A model whose halves live on two workers, trained with distributed autograd and a distributed optimizer.

    rpcdist run -n 3 examples/torch/split_model.py

Rank 0 has scikit-learn's digits and the loss. It cuts each batch in two, so both halves of the model have work, and
the activations go straight from the first half to the second. To run this on torch's own RPC, replace
`rpcdist.torch` by `torch.distributed` in the imports.
"""

import os
import time

import torch
from parameter_server import load
from torch import nn

from rpcdist.torch import autograd, rpc
from rpcdist.torch.nn import RemoteModule
from rpcdist.torch.optim import DistributedOptimizer

STEPS, BATCH, PIECES = 300, 64, 2


class Front(nn.Sequential):
    def __init__(self):
        torch.manual_seed(1)
        super().__init__(nn.Linear(64, 128), nn.ReLU())


class Back(nn.Sequential):
    def __init__(self):
        torch.manual_seed(2)
        super().__init__(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, hidden):
        return super().forward(hidden.to_here())


def predict(front, back, images):
    hidden = [front.get_module_rref().remote().forward(piece) for piece in images.chunk(PIECES)]
    return torch.cat(torch.futures.wait_all([back.forward_async(piece) for piece in hidden]))


def lead():
    torch.manual_seed(0)
    images, labels, test_images, test_labels = load()
    front, back = RemoteModule("worker1/cpu", Front), RemoteModule("worker2/cpu", Back)
    parameters = front.remote_parameters() + back.remote_parameters()
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=0.1, momentum=0.9)
    began = time.perf_counter()
    for _ in range(STEPS):
        rows = torch.randint(len(labels), (BATCH,))
        with autograd.context() as context_id:
            loss = nn.functional.cross_entropy(predict(front, back, images[rows]), labels[rows])
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
    print(f"{STEPS} steps in {time.perf_counter() - began:.3f} s")
    print(f"last loss: {loss.item():.4f}")
    print(f"held-out accuracy: {(predict(front, back, test_images).argmax(1) == test_labels).float().mean():.1%}")


if __name__ == "__main__":
    if os.environ.get("WORLD_SIZE") != "3":
        raise SystemExit(f"This needs 3 ranks.\n\n{__doc__}")
    rank = int(os.environ["RANK"])
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=3)
    if rank == 0:
        lead()
    rpc.shutdown()
