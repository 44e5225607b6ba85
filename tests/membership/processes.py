"""Worker processes, with the test standing in for their control channels."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

TIMEOUT = 30
TOKEN = "test token"


class Inbox:
    """Events, which a test takes by kind. Any thread may use it."""

    def __init__(self):
        self.events = []
        self._changed = threading.Condition()

    def put(self, *event):
        with self._changed:
            self.events.append(event)
            self._changed.notify_all()

    def expect(self, *prefix):
        """Take the first event that starts this way, and return the rest of it."""

        def find():
            return next((event for event in self.events if event[: len(prefix)] == prefix), None)

        with self._changed:
            event = self._changed.wait_for(find, TIMEOUT)
            assert event, f"no {prefix} among {self.events}"
            self.events.remove(event)
        return event[len(prefix) :]

    def all(self, kind):
        return [event[1:] for event in self.events if event[0] == kind]


class Process(Inbox):
    def __init__(self, cluster, rank, popen):
        super().__init__()
        self.rank, self.popen = rank, popen
        self._cluster = cluster
        self._writing = threading.Lock()
        self.reader = threading.Thread(target=self._read)
        self.reader.start()

    def send(self, *command):
        with self._writing, contextlib.suppress(BrokenPipeError):
            os.write(self.popen.stdin.fileno(), json.dumps(command).encode() + b"\n")

    def call(self, *command):
        self.send(*command)
        return self.expect(command[0])[0]

    def _read(self):
        for line in self.popen.stdout:
            event = json.loads(line)
            self._cluster.route(self, *event)
            self.put(*event)
        self._cluster.route(self, "exit")


class Cluster:
    def __init__(self, port, stderr):
        self.workers = []
        self.environ = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "RPCDIST_TOKEN": TOKEN,
            "http_proxy": f"http://127.0.0.1:{port}",  # must be ignored
        }
        self._stderr = stderr
        self._children = []
        self._lock = threading.Lock()
        self._watches = set()
        self._dead = set()

    def spawn(self, *ranks):
        script = str(Path(__file__).with_name("worker.py"))
        workers = [Process(self, rank, self._popen(script, stderr=self._stderr)) for rank in ranks]
        self.workers += workers
        for worker in workers:
            worker.expect("ready")
        return workers

    def start(self, size):
        workers = self.spawn(*range(size))
        for worker in workers:
            worker.send("join", {"rank": worker.rank, "world_size": size})
        for worker in workers:
            worker.expect("join")
        return workers

    def daemon(self, *options):
        """The running command, and the address that it printed."""
        popen = self._popen("-m", "rpcdist", "coordinator", "--bind", "127.0.0.1:0", *options, stderr=subprocess.PIPE)
        return popen, popen.stdout.readline().decode().split()[-1]

    def route(self, sender, event, *facts):
        with self._lock:
            if event == "announce":
                for worker in self.workers:
                    if worker is not sender:
                        worker.send("announced", sender.rank, *facts)
            elif event == "watch":
                self._watches.add((sender, facts[0]))
            elif event == "exit":
                self._dead.add(sender.rank)
            for watcher, rank in [watch for watch in self._watches if watch[1] in self._dead]:
                self._watches.remove((watcher, rank))
                watcher.send("report_suspect", rank)

    def close(self):
        for child in self._children:
            child.kill()
        for worker in self.workers:
            worker.reader.join()
        for child in self._children:
            child.communicate()

    def _popen(self, *arguments, stderr):
        pipe = subprocess.PIPE
        command = [sys.executable, *arguments]
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, env=self.environ)
        self._children.append(child)
        return child
