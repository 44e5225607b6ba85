"""A real Slurm cluster on network namespaces, which keeps all its files in one directory."""

import contextlib
import os
import secrets
import shutil
import subprocess
import time
from pathlib import Path

from tests import hosts

NODES = ["cpu1", "gpu1", "gpu2"]  # no resolver knows these names

_CONFIG = """
ClusterName=test
SlurmctldHost=cpu1({controller})
SlurmUser=root
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=bf_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PartitionName=all Nodes=ALL Default=YES
PartitionName=cpu Nodes=cpu1
PartitionName=gpu Nodes=gpu[1-2]
"""
# As on Debian, a node's own name is a loopback address to itself. The shell stays, to reap Slurm's orphans.
_ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && "$@"; exit $?'


def obstacle():
    """Why the cluster cannot be made here, or None."""
    if missing := [tool for tool in ("slurmctld", "slurmd", "srun", "munged") if not shutil.which(tool)]:
        return f"needs {', '.join(missing)}: apt-get install slurm-wlm munge"
    return hosts.obstacle()


class Slurm:
    def __init__(self, network, root, stack):
        self.network, self._root, self._stack = network, Path(root), stack
        self.environ = {"SLURM_CONF": f"{root}/slurm.conf"}
        config = _CONFIG.format(controller=network.addresses[0], root=root)
        for node, address in zip(NODES, network.addresses, strict=True):
            config = f"NodeName={node} NodeAddr={address} CPUs=4\n{config}"
            (self._root / f"hosts-{node}").write_text(f"127.0.0.1 localhost\n127.0.1.1 {node}\n")
        Path(self.environ["SLURM_CONF"]).write_text(config)
        (self._root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # never used, but slurmd must load one

    def start(self):
        root = self._root
        (root / "munge.key").touch(0o600)
        (root / "munge.key").write_bytes(secrets.token_bytes(128))
        files = (f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed", "log"))
        self._daemon("cpu1", "munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
        self._await((root / "munge.socket").exists)
        self._daemon("cpu1", "slurmctld", "-D")
        for node in NODES:
            self._daemon(node, "slurmd", "-D", "-N", node)
        self._await(lambda: self.run("sinfo", "-h", "-N", "-p", "all", "-o", "%t").stdout.split() == ["idle"] * 3)

    def on(self, node):
        """The words that run a command on a node, in a process namespace that ends with the command."""
        namespace, names = self.network.names[NODES.index(node)], f"{self._root}/hosts-{node}"
        unshare = "unshare", "--uts", "--pid", "--mount-proc", "--kill-child"
        return "ip", "netns", "exec", namespace, *unshare, "sh", "-c", _ENTER, "sh", node, names

    def run(self, *command, cwd=None, **variables):
        environ = os.environ | self.environ | variables
        command = *self.on("cpu1"), *command
        return subprocess.run(command, cwd=cwd, env=environ, capture_output=True, text=True, timeout=100)

    def _daemon(self, node, *command):
        with (self._root / f"{node}-{command[0]}.log").open("w") as log:
            daemon = subprocess.Popen([*self.on(node), *command], env=os.environ | self.environ, stdout=log, stderr=log)
        self._stack.enter_context(daemon)
        self._stack.callback(daemon.kill)

    def _await(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            logs = "\n".join(f"{path.name}:\n{path.read_text()}" for path in self._root.glob("*.log"))
            assert time.monotonic() < deadline, logs
            time.sleep(0.1)


@contextlib.contextmanager
def cluster(root):
    with hosts.Hosts(len(NODES)) as network, contextlib.ExitStack() as stack:
        slurm = Slurm(network, root, stack)
        slurm.start()
        yield slurm
