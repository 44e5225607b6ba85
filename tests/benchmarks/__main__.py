"""Runs the same work on rpcdist and on its peers, and prints a Markdown table.

In each round every library gets fresh processes and the machine to itself, since some poll even when idle.
"""

import argparse
import json
import os
import platform
import secrets
import shutil
import socket
import statistics
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

from tests.benchmarks.cases import CASES, MIB

NAMES = {"torch_rpc": "torch RPC", "grpc_aio": "grpc.aio", "open_mpi": "Open MPI", "gloo": "Gloo"}
ROOT = Path(__file__).parents[2]


def commands(library, ranks, tcp, indices):
    """Each process to start, with its own variables."""
    program = [sys.executable, "-m", f"tests.benchmarks.libraries.{library.removesuffix('_off')}", *map(str, indices)]
    if library != "open_mpi":
        return [(program, {"RANK": str(rank)}) for rank in range(ranks)]
    mpirun = shutil.which("mpirun", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    options = ["--allow-run-as-root", "-n", str(ranks)]
    if ranks > os.cpu_count():
        options += ["--oversubscribe"]
    if tcp:
        options += ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]
    return [([mpirun, *options, *program], {})]


def run(library, ranks, tcp, indices):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "RPCDIST_TOKEN": secrets.token_hex(16),
        "RPCDIST_TRANSPORT": "tcp" if tcp else "auto",
        "RPCDIST_DIRECT_COPY": "off" if library == "ours_off" else "auto",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TP_SOCKET_IFNAME": "lo",
    }
    processes = [
        subprocess.Popen(
            command, env=shared | own, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for command, own in commands(library, ranks, tcp, indices)
    ]
    try:
        outputs = [processes[0].communicate(timeout=600)[0]]
    finally:
        for process in processes:
            process.kill()
        outputs_of_others = [process.communicate()[0] for process in processes[1:]]
    results = dict(json.loads(line[7:]) for line in outputs[0].splitlines() if line.startswith("RESULT "))
    if processes[0].returncode or results.keys() != set(indices):
        sys.exit(f"{library} failed:\n" + "\n".join(outputs + outputs_of_others))
    return results


def show(times):
    """The median of the rounds, and their range."""
    if not times:
        return ""
    scale, unit = (1e6, "µs") if statistics.median(times) < 1e-3 else (1e3, "ms")
    low, middle, high = (f"{float(f'{t * scale:.3g}'):g}" for t in (min(times), statistics.median(times), max(times)))
    return f"{middle} {unit} ({low}-{high})"


def ratio(ours, peers):
    return f"{min(map(statistics.median, peers.values())) / statistics.median(ours):.2f}" if ours and peers else ""


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose titles contain one of these")
    parser.add_argument("--calls", action="store_true", help="run only the remote calls of up to 1 MiB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="time rpcdist alone")
    args = parser.parse_args()
    chosen = [i for i, case in enumerate(CASES) if not args.words or any(word in case.title for word in args.words)]
    if args.calls:
        chosen = [i for i in chosen if CASES[i].peers == ("torch_rpc",) and CASES[i].nbytes <= MIB]
    jobs = defaultdict(list)
    for index in chosen:
        case = CASES[index]
        ours = [] if case.peers == ("bare",) else ["ours", "ours_off"] if case.copies_directly else ["ours"]
        for library in (*ours, *(() if args.no_peers else case.peers)):
            jobs[library, case.ranks, case.tcp].append(index)
    times = defaultdict(list)
    for round in range(args.rounds):
        print(f"Round {round + 1} of {args.rounds}", file=sys.stderr)
        for job, indices in jobs.items():
            for index, seconds in run(*job, indices).items():
                times[index, job[0]].append(seconds)

    packages = ("numpy", "grpcio", *(() if args.no_peers else ("torch", "mpi4py")))
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {versions}\n")
    print("| Work | rpcdist | Peers | Ratio | With direct copies off |\n|---|---|---|---|---|")
    for index in chosen:
        case, ours = CASES[index], times.get((index, "ours"))
        peers = {library: times[index, library] for library in case.peers if (index, library) in times}
        listed = "; ".join(f"{NAMES.get(library, '')} {show(found)}".strip() for library, found in peers.items())
        off = times.get((index, "ours_off"))
        cells = (
            case.title,
            show(ours),
            listed,
            ratio(ours, peers),
            ", ".join(filter(None, [show(off), ratio(off, peers)])),
        )
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
