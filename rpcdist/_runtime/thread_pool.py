"""A thread pool that is cheap for floods of short tasks and cannot deadlock on tasks that wait."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from rpcdist._runtime.blocking import blocked_threads, new_latch
from rpcdist._runtime.thread_role import Role, this_thread

logger = logging.getLogger("rpcdist")

Task = Callable[[], object]

_SLOTS = 32  # tasks that may compute at once; more would only fight for the GIL
_IDLE_SECONDS = 10.0
_TICK_SECONDS = 0.02
_STALL_TICKS = 10
_STALL_THREADS = 4  # added after each stall in a process that is computing
_OVERLOAD_TICKS = 50


class ThreadPool:
    """Runs tasks on threads that are made on need and end when idle. Any thread may touch it.

    At most one wake-up is pending, and the woken thread wakes another if tasks remain. So one thread clears a batch
    of short tasks, and tasks that block each get their own. Past `_SLOTS` threads, a watcher stops counting those
    that only wait, which frees their slots. When `limit` threads are busy and no task has started for a second, the
    queued tasks go to `refuse`.
    """

    def __init__(
        self,
        name: str,
        limit: float = math.inf,
        refuse: Callable[[Task], None] | None = None,
        role: Role = Role.LIBRARY,
    ) -> None:
        self._name = name
        self._role = role
        self._limit = limit
        self._refuse = refuse
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child does this, since it has none of the threads."""
        self._lock = threading.Lock()
        self._queue: deque[Task] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle: list[threading.Lock] = []
        self._running: dict[int, int] = {}  # thread id -> serial of its task
        self._started = 0
        self._wakeup_pending = False
        self._uncounted: set[int] = set()  # threads whose task was seen waiting
        self._inline_tasks: set[Task] = set()  # the tasks in `run_inline`
        self._watching = False
        self._draining: set[threading.Thread] = set()  # these end when the queue is empty

    def submit(self, task: Task) -> None:
        self._queue.append(task)
        if not self._wakeup_pending:  # else the woken thread reads the queue after it clears this flag
            with self._lock:
                if self._queue and not self._wakeup_pending:
                    self._wake_thread()

    def run_inline(self, task: Task) -> bool:
        """Run a task on this thread, which counts against the limit meanwhile. False if that is reached."""
        inline_tasks = self._inline_tasks
        inline_tasks.add(task)
        try:
            if len(inline_tasks) + len(self._running) > self._limit:
                return False
            task()
            return True
        finally:
            inline_tasks.discard(task)
            if self._queue:
                with self._lock:
                    if self._queue and not self._wakeup_pending:
                        self._wake_thread()

    def drain(self, seconds: float) -> None:
        """End each thread once it has no task, and wait some time for that. The pool stays usable."""
        deadline = time.monotonic() + seconds
        while True:  # a task may have started another thread
            with self._lock:
                self._draining = set(filter(threading.Thread.is_alive, self._threads))
                while self._idle:
                    self._idle.pop().release()
                threads = self._draining - {threading.current_thread()}
            if not threads or time.monotonic() >= deadline:
                return
            for thread in threads:
                thread.join(max(0.0, deadline - time.monotonic()))

    def _wake_thread(self) -> None:
        if len(self._running) < min(_SLOTS + len(self._uncounted), self._limit - len(self._inline_tasks)):
            if self._idle:
                latch = self._idle[-1]
                del self._idle[-1]  # Ctrl-C could strike after a `pop`, and the thread would sleep for good
                latch.release()
                self._wakeup_pending = True
            else:
                self._wakeup_pending = self._start(self._work)
        if not self._wakeup_pending and not self._watching:
            self._watching = self._start(self._watch)

    def _start(self, body: Task) -> bool:
        thread = threading.Thread(target=body, name=self._name, daemon=True)
        if len(self._threads) > 2 * (len(self._running) + len(self._idle)):
            self._threads = set(filter(threading.Thread.is_alive, self._threads))
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:  # the system has no more threads
            return False
        return True

    def _work(self) -> None:
        this_thread.role = self._role
        me, thread = threading.get_ident(), threading.current_thread()
        latch = new_latch()
        woken = True
        while True:
            task = None
            with self._lock:
                if woken:
                    self._wakeup_pending = woken = False
                if self._uncounted:
                    self._uncounted.discard(me)
                if self._queue:
                    self._running[me] = self._started + 1  # register before counting, as `run_inline` does
                    if len(self._running) + len(self._inline_tasks) <= self._limit:
                        task = self._queue.popleft()
                        self._started += 1
                if task is None:
                    self._running.pop(me, None)
                    if thread in self._draining:
                        return
                    self._idle.append(latch)
                if self._queue and not self._wakeup_pending:
                    self._wake_thread()
            if task is not None:
                try:
                    task()
                except BaseException:
                    logger.exception("A task on %s failed", self._name)
            elif self._sleep(latch):
                woken = True
            else:
                return

    def _sleep(self, latch: threading.Lock) -> bool:
        if latch.acquire(True, _IDLE_SECONDS):
            return True
        with self._lock:
            if latch in self._idle:
                self._idle.remove(latch)
                return False
        return latch.acquire()  # the thread was woken just as the wait ran out

    def _watch(self) -> None:
        this_thread.role = self._role
        stalled_ticks = 0
        while True:
            started, cpu = self._started, time.process_time()
            time.sleep(_TICK_SECONDS)
            refused: list[Task] = []
            with self._lock:
                if not self._queue:
                    self._watching = False
                    return
                stalled_ticks = stalled_ticks + 1 if self._started == started else 0
                if time.process_time() - cpu < _TICK_SECONDS / 2:  # little CPU was used, so the long tasks are asleep
                    self._uncounted.update(thread for thread, serial in self._running.items() if serial <= started)
                elif stalled_ticks >= _STALL_TICKS:  # some may wait on users' locks
                    self._uncounted.update(list(self._running.keys() - self._uncounted)[:_STALL_THREADS])
                self._uncounted.update(blocked_threads.intersection(self._running))
                if not self._wakeup_pending:
                    self._wake_thread()
                if self._refuse and not self._wakeup_pending and stalled_ticks >= _OVERLOAD_TICKS:
                    refused = [self._queue.popleft() for _ in range(len(self._queue))]
            while refused and self._refuse:
                self._refuse(refused.pop())
