"""Times CUDA tensors in rpcdist beside torch RPC and Gloo, on two ranks that share a GPU, and prints Markdown tables.

Each library gets fresh processes and the GPU to itself. A cell is the median of the repeats, with their range.
"""

import argparse
import contextlib
import os
import platform
import socket
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass

import torch

import rpcdist
from rpcdist.testing import Ranks, RanksFailed
from tests.benchmarks import cuda_ranks
from tests.benchmarks.__main__ import NAMES, ratio, show
from tests.benchmarks.cases import KIB, MIB
from tests.benchmarks.cuda_ranks import Payload

# The twelve tensors of a transformer layer of width 512, in bytes. Attention and the MLP have four matrices.
_LAYER = (3 * MIB, 6 * KIB, MIB, 2 * KIB, 4 * MIB, 8 * KIB, 4 * MIB, *[2 * KIB] * 5)
PAYLOADS = [
    Payload("4 KiB", (4 * KIB,), 100),
    Payload("1 MiB", (MIB,), 50),
    Payload("64 MiB", (64 * MIB,), 7),
    Payload("1 GiB", (1024 * MIB,), 3),
    Payload("state dict", _LAYER * 25, 3),
]
PEERS = {"call": "torch_rpc", "all_reduce": "gloo", "broadcast": "gloo"}
LIBRARIES = {"ours": cuda_ranks.Ours, "torch_rpc": cuda_ranks.TorchRpc, "gloo": cuda_ranks.Gloo}
COLUMNS = [*LIBRARIES, "ours_cpu", "copies"]


@dataclass(frozen=True)
class Case:
    work: str
    payload: Payload
    tcp: bool

    @property
    def title(self):
        return f"{self.work} {self.payload.title} {'tcp' if self.tcp else 'host'}"


CASES = [Case(work, payload, tcp) for tcp in (False, True) for work in PEERS for payload in PAYLOADS]


def key(case, column):
    """What a cell measures. Gloo has only TCP, so one measurement serves both tables."""
    return Case(case.work, case.payload, case.tcp or column == "gloo"), column


def plan(cases, columns):
    """The cells to measure, by the library and transport of the processes that measure them."""
    jobs = defaultdict(dict)
    for case in cases:
        for column in ("ours", PEERS[case.work], *["ours_cpu"] * case.tcp):
            if column in columns:
                cell = key(case, column)
                jobs[column.removesuffix("_cpu"), cell[0].tcp][cell] = None
    return jobs


def measure(name, tcp, cells, device):
    """Yield each cell with the seconds of its repeats. A collective's repeat is as long as its slower rank's."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"RPCDIST_TRANSPORT": "tcp" if tcp else "auto", "OMP_NUM_THREADS": 1}
    if name != "ours":
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
    library = LIBRARIES[name]()
    # The ranks' own output must stay out of the tables.
    with contextlib.redirect_stdout(sys.stderr), Ranks(2, env=env, join=False) as ranks:
        ranks.run(library.start, device, tcp)
        for case, column in cells:
            arguments = case.payload, device, "cpu" if column == "ours_cpu" else device
            if case.work == "call":
                times = ranks.run(cuda_ranks.time_call, library, *arguments, on=[0])
            else:
                times = ranks.run(cuda_ranks.time_collective, library, case.work, *arguments)
            yield (case, column), [max(repeat) for repeat in zip(*times, strict=True)]
        ranks.run(library.stop)


def print_table(cases, times, copies):
    """Print cases that all have the same transport."""
    tcp = cases[0].tcp
    last = ("rpcdist, CPU tensor", "CUDA over CPU") if tcp else ("Copy on the device", "Pinned copy to the host")
    print(f"\n| {'Over TCP' if tcp else 'On one host'} | rpcdist | Peer | Ratio | {' | '.join(last)} |")
    print("|---" * 6 + "|")
    for case in cases:
        name = PEERS[case.work]
        ours, peer, on_cpu = (times.get(key(case, column)) for column in ("ours", name, "ours_cpu"))
        cells = [
            f"{'Call' if case.work == 'call' else f'`{case.work}`'}, {case.payload.title}",
            show(ours),
            f"{NAMES[name]} {show(peer)}" if peer else "",
            ratio(ours, peer and {name: peer}),
        ]
        if tcp:
            cells += [show(on_cpu), ratio(on_cpu, ours and {"ours": ours})]
        else:
            cells += map(show, copies.get(case.payload, (None, None)))
        print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.cuda", description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        help="run only the cases whose titles have all the words of one of these. "
        "Titles are like 'call 4 KiB host' and 'broadcast state dict tcp'",
    )
    parser.add_argument("--only", nargs="+", choices=COLUMNS, default=COLUMNS, help="measure only these columns")
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu to try the benchmark without a GPU")
    args = parser.parse_args()
    wanted = [set(pattern.split()) for pattern in args.patterns or [""]]
    cases = [case for case in CASES if any(words <= set(case.title.split()) for words in wanted)]
    if not cases:
        parser.error(f"no case matches. The titles are: {', '.join(case.title for case in CASES)}")
    if args.device != "cpu" and not (cuda := rpcdist.capabilities()["cuda"]):
        sys.exit(cuda.reason)
    device = str(torch.empty(0, device=args.device).device)

    times, failed = {}, []
    for (name, tcp), cells in plan(cases, args.only).items():
        try:
            for (case, column), seconds in measure(name, tcp, cells, device):
                times[case, column] = seconds
                print(f"{column}: {case.title}: {statistics.median(seconds) * 1e3:.3f} ms", file=sys.stderr)
        except RanksFailed as error:
            failed.append(name + " over TCP" * tcp)
            print(error, file=sys.stderr)
    payloads = {case.payload for case in cases if not case.tcp and "copies" in args.only}
    copies = {each: [cuda_ranks.time_copy(each, device, to_host=to) for to in (False, True)] for each in payloads}

    hardware = "No GPU" if device == "cpu" else f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
    print(f"{hardware}, {os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}")
    for tcp in (False, True):
        if chosen := [case for case in cases if case.tcp == tcp]:
            print_table(chosen, times, copies)
    if failed:
        sys.exit(f"These failed, as shown above: {', '.join(failed)}")


if __name__ == "__main__":
    main()
