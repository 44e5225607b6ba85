"""Times the training loops of examples/torch on rpcdist and on torch RPC, and prints a Markdown table.

The copy for torch RPC differs in its imports alone. Each run has three fresh processes with one compute thread each.
"""

import argparse
import os
import platform
import re
import statistics
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tests.programs import ROOT, RPCDIST, finished

EXAMPLES = {"parameter_server.py": "Batching parameter server", "split_model.py": "Model split over two workers"}
LIBRARIES = {"rpcdist": "rpcdist.torch", "torch RPC": "torch.distributed"}
SETTINGS = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}


class Run(NamedTuple):
    steps: int
    seconds: float
    loss: float
    accuracy: float


def run(example, package):
    with tempfile.TemporaryDirectory() as directory:
        for name in EXAMPLES:
            source = (ROOT / "examples" / "torch" / name).read_text()
            Path(directory, name).write_text(re.sub(r"(?m)^from rpcdist\.torch", f"from {package}", source))
        command = *RPCDIST, "run", "-n", 3, Path(directory, example)
        output = finished(*command, env=os.environ | SETTINGS, timeout=300).stdout
    found = re.search(r"(?s)(\d+) steps in (\S+) s.*last loss: (\S+).*accuracy: (\S+)%", output)
    return Run(int(found[1]), *map(float, found.groups()[1:]))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.torch_examples", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be 1 or more")
    runs = {(example, library): [] for example in EXAMPLES for library in LIBRARIES}
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}", file=sys.stderr)
        for (example, library), results in runs.items():
            results.append(run(example, LIBRARIES[library]))

    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, torch {version('torch')}")
    print(f"\n| Example | {' | '.join(LIBRARIES)} | Ratio | Held-out accuracy |\n|---|---|---|---|---|")
    for example, title in EXAMPLES.items():
        ours, theirs = both = [runs[example, library] for library in LIBRARIES]
        times = [sorted(result.seconds for result in results) for results in both]
        cells = [f"{statistics.median(each):.2f} s ({each[0]:.2f}-{each[-1]:.2f})" for each in times]
        ratio = statistics.median(times[1]) / statistics.median(times[0])
        accuracies = f"{ours[0].accuracy}% and {theirs[0].accuracy}%"
        print(f"| {title}, {ours[0].steps} steps | {' | '.join(cells)} | {ratio:.2f} | {accuracies} |")


if __name__ == "__main__":
    main()
