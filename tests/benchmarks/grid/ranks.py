"""The program of each rank: it times both libraries in turn on each cell, and then checks their results."""

import faulthandler
import json
import sys
import time
from itertools import repeat

import numpy as np

import rpcdist
from tests.benchmarks.grid.cells import Cell
from tests.benchmarks.grid.works import COMM, ways

TURN_SECONDS = 0.01  # long beside a barrier and the scheduler's time slice
FEWEST_TURNS = 3
STUCK_SECONDS = 120


def turn(act, barrier, calls):
    """Return the seconds of a call, from the first rank's start to the last rank's end. The ranks share a clock."""
    barrier()
    began = time.monotonic()
    for _ in repeat(None, calls):
        act()
    ended = time.monotonic()
    barrier()  # the library's own, so that the other does not take a core from a rank that is still at work
    starts, ends = zip(*COMM.allgather((began, ended)), strict=True)
    return (max(ends) - min(starts)) / calls


def calls_in_a_turn(seconds):
    return max(1, round(TURN_SECONDS / seconds))


def warm_up(act, barrier):
    """Return how many calls fill a turn."""
    turn(act, barrier, 1)  # it may open channels
    calls = 1
    while (seconds := turn(act, barrier, calls)) * calls < TURN_SECONDS / 4:
        calls *= 4
    return calls_in_a_turn(seconds)


def measure(cell, group, seconds):
    """Return the median time of a call for rpcdist and for MPI."""
    both = ways(cell, group)
    players = [(way.act, barrier) for way, barrier in zip(both, (group.barrier, COMM.Barrier), strict=True)]
    calls = [warm_up(*player) for player in players]
    times, spent = ([], []), 0.0
    while len(times[0]) < FEWEST_TURNS or spent < seconds:
        for library in (0, 1) if len(times[0]) % 2 else (1, 0):
            times[library].append(each := turn(*players[library], calls[library]))
            spent += each * calls[library]
            # The first calls can be far slower, while a channel opens. Too short a turn would time its barriers.
            calls[library] = calls_in_a_turn(each)
    for way, name in zip(both, ("rpcdist", "MPI"), strict=True):
        if not way.is_right():
            raise SystemExit(f"{name} gave rank {group.rank} a wrong result in {cell}")
    return np.median(times, axis=1).tolist()


def main():
    seconds, cells = json.loads(sys.argv[1])
    with rpcdist.init_rpc():
        for cell in cells:
            faulthandler.dump_traceback_later(STUCK_SECONDS + 2 * seconds, exit=True)
            times = measure(Cell(*cell), rpcdist.world(), seconds)
            if COMM.rank == 0:
                print("RESULT", json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
