"""Train a classifier of handwritten digits, data-parallel. It needs scikit-learn, for the data.

    rpcdist run -n 4 examples/digits.py

Rank 0 gives every worker a shard of the images, and keeps a reference to each. The workers then take the same steps
of gradient descent, adding up their gradients with `all_reduce`, so the result is that of training in one process.
"""

import argparse

import numpy as np

import rpcdist

CLASSES = 10
LEARNING_RATE = 2.0
ROUNDS, STEPS_PER_ROUND = 6, 50


class Shard:
    """One worker's part of the training set, and its copy of the model: a softmax regression."""

    def __init__(self, images, labels):
        self.images = images
        self.targets = np.eye(CLASSES)[labels]
        self.weights = np.zeros((images.shape[1], CLASSES))

    def train(self, steps):
        """Every shard must do this at the same time. Returns the loss over all shards, and the weights."""
        world = rpcdist.world()
        count = world.all_reduce(len(self.images))
        for _ in range(steps):
            gradient = self.images.T @ (self.probabilities() - self.targets)
            self.weights -= LEARNING_RATE * world.all_reduce(gradient) / count
        loss = -(self.targets * np.log(self.probabilities())).sum()
        return world.all_reduce(loss) / count, self.weights

    def probabilities(self):
        scores = self.images @ self.weights
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)


def load():
    """The images and labels to train on, then those held out."""
    from sklearn.datasets import load_digits  # only rank 0 needs it

    pixels, labels = load_digits(return_X_y=True)
    images = np.column_stack([pixels / 16, np.ones(len(pixels))])  # the last column is for the bias
    held_out, kept = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 4])
    return images[kept], labels[kept], images[held_out], labels[held_out]


def lead(save):
    images, labels, test_images, test_labels = load()
    workers = rpcdist.workers()
    shards = []
    for worker, rows in zip(workers, np.array_split(np.arange(len(labels)), len(workers)), strict=True):
        shards.append(rpcdist.remote(worker, Shard, args=(images[rows], labels[rows])))
        print(f"{worker.name} holds {len(rows)} images")

    for done in range(STEPS_PER_ROUND, ROUNDS * STEPS_PER_ROUND + 1, STEPS_PER_ROUND):
        loss, weights = rpcdist.wait_all([shard.rpc_async().train(STEPS_PER_ROUND) for shard in shards])[0]
        print(f"step {done:3}: loss {loss:.4f}")

    correct = (test_images @ weights).argmax(axis=1) == test_labels
    print(f"held-out accuracy: {correct.mean():.1%} ({correct.sum()} of {len(correct)} images)")
    if save:
        np.save(save, weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--save", metavar="PATH", help="write the weights to this .npy file")
    args = parser.parse_args()
    # The other ranks have nothing to do in the block. Leaving it, they serve calls until rank 0 leaves it too.
    with rpcdist.init_rpc() as agent:
        if agent.rank == 0:
            lead(args.save)
