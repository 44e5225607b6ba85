"""The same programs on torch.distributed.rpc and on rpcdist must give the same answers."""

import pytest

from rpcdist.testing import Ranks
from tests.torch import programs

PACKAGES = ["torch.distributed", "rpcdist.torch"]
JOBLESS = [programs.without_a_job, programs.shapes_of_the_api]
LOOPBACK_ONLY = {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}


def answer(program):
    try:
        return programs.plain(program())
    except Exception as error:  # so that one program's failure does not hide the others' answers
        return Exception(f"{program.__name__} raised {error!r}")


def bad_names(directory):
    def attempt(number, name):
        options = programs.rpc.TensorPipeRpcBackendOptions(init_method=f"file://{directory}/alone{number}")
        return programs.outcome(programs.rpc.init_rpc, name, rank=0, world_size=1, rpc_backend_options=options)

    return [attempt(*case) for case in enumerate(["a b", "a/b", "é", "", "x" * 128, 3])]


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """By package, then by program. The same three processes form a job of each library in turn."""
    found = {}
    with Ranks(3, join=False, env=LOOPBACK_ONLY) as ranks:
        for package in PACKAGES:
            directory = tmp_path_factory.mktemp("meeting")
            ranks.run(programs.use, package)
            mine = found[package] = {program: ranks.run(answer, program, on=[0])[0] for program in JOBLESS}
            ranks.run(programs.join, f"file://{directory}/job")
            mine["second init"] = ranks.run(programs.fails, programs.join, f"file://{directory}/again")
            mine |= {program: ranks.run(answer, program, on=[0], timeout=100)[0] for program in programs.PROGRAMS}
            # Torch's graceful shutdown can time out after calls that failed. The examples end with one.
            ranks.run(lambda graceful: programs.rpc.shutdown(graceful), package == "rpcdist.torch")
            mine["after shutdown"] = ranks.run(programs.outcome, lambda: programs.rpc.rpc_sync(0, abs, (1,)))
            mine["bad names"] = ranks.run(bad_names, directory, on=[0])
    return found


def narrowed(ours, theirs):
    """An error may have more classes than torch's, as long as each `except` that catches torch's catches it."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return [narrowed(*pair) for pair in zip(ours, theirs, strict=True)]
    both_raised = isinstance(ours, programs.Raised) and isinstance(theirs, programs.Raised)
    return ours & theirs if both_raised else ours


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "program",
    [*JOBLESS, *programs.PROGRAMS, "second init", "after shutdown", "bad names"],
    ids=lambda program: getattr(program, "__name__", program),
)
@pytest.mark.slow
def test_same_answer(answers, program):
    theirs, ours = (answers[package][program] for package in PACKAGES)
    assert narrowed(ours, theirs) == theirs  # the exceptions of programs that failed are never equal
