"""Send a file of any size from rank 0 to all ranks in one `broadcast`, and compare checksums.

    rpcdist run -n 3 examples/broadcast_file.py PATH

Only rank 0 needs the file. Each of the others needs its size in memory.
"""

import argparse
import hashlib
import sys
import time
from pathlib import Path

import numpy as np

import rpcdist


def map_file(path):
    """The file as an array, which is read from the disk as it is sent."""
    try:
        return np.asarray(np.memmap(path, mode="r") if path.stat().st_size else np.fromfile(path, np.uint8))
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}")


def send(world, path):
    data = map_file(path)
    world.barrier()
    began = time.perf_counter()
    world.broadcast(data, progress=True)
    world.barrier()
    print(f"sent {data.size:,} bytes to {world.size - 1} other ranks in {time.perf_counter() - began:.2f} s")

    with path.open("rb") as file:
        checksums = world.gather(hashlib.file_digest(file, "sha256").hexdigest())
    for rank, checksum in enumerate(checksums):
        print(f"sha256 on rank {rank}: {checksum}")
    if len(set(checksums)) > 1:
        sys.exit("The checksums differ.")
    print("all checksums match")


def receive(world):
    world.barrier()
    data = world.broadcast()  # a receiver need not know the size
    world.barrier()
    world.gather(hashlib.sha256(data).hexdigest())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, metavar="PATH")
    args = parser.parse_args()
    try:
        with rpcdist.init_rpc() as agent:
            if agent.rank == 0:
                send(rpcdist.world(), args.path)
            else:
                receive(rpcdist.world())
    except rpcdist.RpcdistError as error:
        sys.exit(str(error))
