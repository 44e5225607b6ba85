"""A worker process with a session and no transport. Commands and events are lines of JSON."""

import ctypes
import json
import logging
import math
import os
import queue
import signal
import socket
import sys
import threading
import time

from rpcdist._base.config import load_config
from rpcdist._base.errors import RpcdistError
from rpcdist._base.members import Endpoint
from rpcdist._membership.bootstrap.join import join
from rpcdist._membership.events import WorkerStatus
from rpcdist._membership.view import RoundResult


def emit(event, *facts):
    os.write(1, json.dumps([event, *facts]).encode() + b"\n")


def join_job(config, listener, cancelled=None):
    """`listener` is a socket that stands for the transport's, and never accepts."""

    def listen(host):
        return Endpoint(host, listener.getsockname()[1], "", "machine")

    return join(config, listen=listen, script=b"script", cancelled=cancelled or threading.Event())


def shut_down(session):
    session.begin_shutdown(serving=False)
    while session.join_round(0, False, math.inf, threading.Event()) is not RoundResult.DONE:
        pass
    session.close("it shut down")


class Worker(logging.Handler):
    def emit(self, record):
        emit("log", record.getMessage())

    def lost(self, rank, reason):
        emit("lost", rank, reason, time.monotonic())

    def announce(self, note):
        emit("announce", note.hex())

    def watch(self, rank):
        emit("watch", rank)

    def status(self, operations):
        return WorkerStatus()

    def run(self, command, *arguments):
        try:
            emit(command, getattr(self, command)(*arguments))
        except (RpcdistError, KeyboardInterrupt) as error:
            emit("error", type(error).__name__, str(error))

    def join(self, arguments):
        self.session = join_job(load_config(**arguments), self.listener)
        self.session.start(self)
        return self.session.roster.generation.hex()

    def shut_down(self):
        shut_down(self.session)

    def leave(self, reason):
        self.session.close(reason)

    def hold_gil(self, seconds):
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))

    def threads(self):
        return [thread.name for thread in threading.enumerate()]


def main():
    worker, commands = Worker(), queue.SimpleQueue()
    worker.listener = socket.create_server(("127.0.0.1", 0))
    logging.getLogger("rpcdist").addHandler(worker)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit "ignore"

    def read():
        for line in sys.stdin:
            match json.loads(line):
                case ["announced", sender, note]:
                    worker.session.announced(sender, bytes.fromhex(note))
                case ["report_suspect", rank]:
                    worker.session.report_suspect(rank, "its channel broke")
                case command:
                    commands.put(command)
        os._exit(0)

    threading.Thread(target=read, name="commands", daemon=True).start()
    emit("ready")
    while True:
        worker.run(*commands.get())


if __name__ == "__main__":
    main()
