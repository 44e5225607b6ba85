"""Workers as threads of the test, over real sockets, for cases in which no process dies."""

import socket
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from rpcdist._base.config import load_config
from rpcdist._membership.events import WorkerStatus

from .processes import TIMEOUT, TOKEN, Inbox
from .worker import join_job, shut_down


class Listener(Inbox):
    def __init__(self, session, rank, peers):
        super().__init__()
        self.session, self._rank, self._peers = session, rank, peers

    def lost(self, rank, reason):
        self.put("lost", rank, reason)

    def announce(self, note):
        for peer in self._peers:
            if peer is not self:
                peer.session.announced(self._rank, note)

    def watch(self, rank):
        pass

    def status(self, operations):
        return WorkerStatus()


class Threads:
    def __init__(self, port):
        self.environ = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "RPCDIST_TOKEN": TOKEN}
        self.pool = ThreadPoolExecutor(16)
        self.cancelled = threading.Event()
        self.listeners = defaultdict(lambda: socket.create_server(("127.0.0.1", 0)))  # by rank
        self._joins = []

    def join(self, rank, size, environ=None, join_timeout=TIMEOUT, **arguments):
        environ = {**self.environ, **(environ or {})}
        config = load_config(rank=rank, world_size=size, environ=environ, join_timeout=join_timeout, **arguments)
        self._joins.append(self.pool.submit(join_job, config, self.listeners[rank], self.cancelled))
        return self._joins[-1]

    def start(self, size, environ=None, each=None):
        joins = [self.join(rank, size, each[rank] if each else environ) for rank in range(size)]
        workers = []
        workers += [Listener(join.result(), rank, workers) for rank, join in enumerate(joins)]
        for worker in workers:
            worker.session.start(worker)
        return workers

    def shut_down(self, *workers):
        list(self.pool.map(shut_down, [worker.session for worker in workers], timeout=TIMEOUT))

    def close(self):
        self.cancelled.set()
        for join in reversed(self._joins):
            if join.exception() is None:
                join.result().close("the test ended")
        self.pool.shutdown()
        for listener in self.listeners.values():
            listener.close()
