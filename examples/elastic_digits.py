"""Train a classifier of handwritten digits while every worker is killed and replaced. It needs scikit-learn.

    rpcdist run -n 3 --restarts 3 examples/elastic_digits.py

No checkpoint is written: a replacement gets the weights from the member that has been there longest. A step counts
only if all members agree that it worked, so the result is that of training in one process.
"""

import argparse
import hashlib
import os
import signal

import numpy as np
from digits import CLASSES, LEARNING_RATE, load

import rpcdist

STEPS = 300


def gradient(weights, images, labels):
    scores = images @ weights
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return images.T @ (odds / odds.sum(axis=1, keepdims=True) - np.eye(CLASSES)[labels])


def train(images, labels, min_size, dies_at):
    group, step, weights = None, 0, np.zeros((images.shape[1], CLASSES))
    while step < STEPS:
        previous, group = group, rpcdist.regroup(min_size=min_size)
        try:
            if group is not previous:
                step, weights = group.broadcast((step, weights))
                if group.rank == 0:
                    print(f"step {step:3}: epoch {group.epoch}, with ranks {group.ranks}")
            if step == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            mine = slice(group.rank, None, group.size)
            update, ok = group.all_reduce(gradient(weights, images[mine], labels[mine])), True
        except (rpcdist.WorkerLostError, rpcdist.GroupBrokenError):
            ok = False
        if group.agree(ok):
            step, weights = step + 1, weights - LEARNING_RATE * update / len(labels)
    return weights


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--save", metavar="PATH", help="write the weights to this .npy file")
    args = parser.parse_args()
    images, labels, test_images, test_labels = load()
    with rpcdist.init_rpc(elastic=True) as agent:
        # Each of those who start the job dies in its turn, rank 0 first. A replacement has a higher rank.
        dies_at = STEPS * (agent.rank + 1) // (agent.world_size + 1) if agent.rank < agent.world_size else None
        weights = train(images, labels, agent.world_size, dies_at)
        accuracy = np.mean((test_images @ weights).argmax(axis=1) == test_labels)
        digest = hashlib.sha256(weights).hexdigest()[:12]
        print(f"{agent.name}, now rank {agent.rank}: weights {digest}, held-out accuracy: {accuracy:.1%}")
        if args.save and agent.name == "worker0":
            np.save(args.save, weights)
