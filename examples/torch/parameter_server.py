"""A parameter server that waits for a gradient from every trainer, and then answers them all with the new weights.

    rpcdist run -n 3 examples/torch/parameter_server.py

Rank 0 is the server, and the other ranks train on their shares of scikit-learn's digits. To run this on torch's own
RPC, replace `rpcdist.torch` by `torch.distributed` in the imports.
"""

import os
import threading
import time

import torch
from torch import nn

from rpcdist.torch import rpc

STEPS, BATCH = 400, 32


def make_model():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def load():
    """The images and labels to train on, then those held out."""
    from sklearn.datasets import load_digits  # only rank 0 needs it

    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    held_out, kept = torch.randperm(len(labels)).tensor_split([len(labels) // 4])
    return images[kept], labels[kept], images[held_out], labels[held_out]


class Server:
    def __init__(self, trainers):
        self.model = make_model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.trainers = trainers
        self.lock = threading.Lock()
        self.gradients = {}
        self.next_weights = torch.futures.Future()

    def weights(self):
        return [parameter.detach().clone() for parameter in self.model.parameters()]

    @rpc.functions.async_execution
    def exchange(self, trainer, gradients):
        """Returns a future, so the trainers that come early hold no thread while they wait for the last."""
        with self.lock:
            reply = self.next_weights
            self.gradients[trainer] = gradients
            if len(self.gradients) < self.trainers:
                return reply
            for index, parameter in enumerate(self.model.parameters()):
                parameter.grad = sum(self.gradients[each][index] for each in range(self.trainers)) / self.trainers
            self.optimizer.step()
            self.gradients, self.next_weights = {}, torch.futures.Future()
            weights = self.weights()
        reply.set_result(weights)
        return reply


def train(server, trainer, images, labels):
    model, generator = make_model(), torch.Generator().manual_seed(trainer)
    weights = server.rpc_sync().weights()
    for _ in range(STEPS):
        for parameter, new in zip(model.parameters(), weights, strict=True):
            parameter.data = new
        rows = torch.randint(len(labels), (BATCH,), generator=generator)
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
        weights = server.rpc_sync().exchange(trainer, torch.autograd.grad(loss, list(model.parameters())))
    return loss.item()


def lead(trainers):
    torch.manual_seed(0)
    images, labels, test_images, test_labels = load()
    server = Server(trainers)
    reference = rpc.RRef(server)
    began = time.perf_counter()
    runs = [
        rpc.rpc_async(n + 1, train, args=(reference, n, images[n::trainers], labels[n::trainers]), timeout=0)
        for n in range(trainers)
    ]
    losses = torch.futures.wait_all(runs)
    print(f"{STEPS} steps in {time.perf_counter() - began:.3f} s")
    print(f"last loss: {sum(losses) / trainers:.4f}")
    print(f"held-out accuracy: {(server.model(test_images).argmax(1) == test_labels).float().mean():.1%}")


if __name__ == "__main__":
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size < 2:
        raise SystemExit(f"This needs 2 ranks or more.\n\n{__doc__}")
    rpc.init_rpc(f"trainer{rank}" if rank else "server", rank=rank, world_size=world_size)
    if rank == 0:
        lead(world_size - 1)
    rpc.shutdown()
