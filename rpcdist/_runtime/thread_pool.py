"""A thread pool that is cheap for floods of short tasks and cannot deadlock on tasks that wait."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from rpcdist._base.errors import RpcdistError
from rpcdist._runtime.blocking import blocked_threads, new_latch
from rpcdist._runtime.loop_thread import call_later_on_any
from rpcdist._runtime.thread_role import Role, this_thread

logger = logging.getLogger("rpcdist")

Task = Callable[[], object]

_SLOTS = 32  # tasks that may compute at once; more would only fight for the GIL
_IDLE_SECONDS = 10.0
_TICK_SECONDS = 0.02
_STALL_TICKS = 10
_STALL_THREADS = 4  # added after each stall in a process that is computing
_OVERLOAD_TICKS = 50
_RETRY_SECONDS = 0.1
_RETRY_TICKS = 10


class GuardedTask:
    """A task that somebody waits for. `fail` gets the exception if it raises, or if no thread can be had for it."""

    __slots__ = ("_run", "fail")

    def __init__(self, run: Task, fail: Callable[[BaseException], object]) -> None:
        self._run = run
        self.fail = fail

    def __call__(self) -> None:
        try:
            self._run()
        except BaseException as error:
            self.fail(error)


class ThreadPool:
    """Runs tasks on threads that are made on need and end when idle. Any thread may touch it.

    At most one wake-up is pending, and the woken thread wakes another if tasks remain. So one thread clears a batch
    of short tasks, and tasks that block each get their own. Past `_SLOTS` threads, a watcher stops counting those
    that only wait, which frees their slots. When `limit` threads are busy and no task has started for a second, the
    queued tasks go to `refuse`. They also do when the system has refused threads for a second. Without `refuse`,
    each `GuardedTask` then fails, and the other tasks stay queued until there is a thread.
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
        self._retry_at = 0.0  # when the last retry that was scheduled is due
        self._draining: set[threading.Thread] = set()  # these end when the queue is empty

    def submit(self, task: Task) -> None:
        try:
            self._queue.append(task)
            if not self._wakeup_pending:  # else the woken thread reads the queue after it clears this flag
                with self._lock:
                    if self._queue and not self._wakeup_pending:
                        self._wake_thread()
        except BaseException:  # restartable, written out since every served call passes here
            self._wake_if_needed()
            raise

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
                self._wake_if_needed()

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

    def _wake_if_needed(self) -> None:
        with self._lock:
            if self._queue and not self._wakeup_pending:
                self._wake_thread()

    def _wake_thread(self) -> None:
        if len(self._running) < min(_SLOTS + len(self._uncounted), self._limit - len(self._inline_tasks)):
            if self._idle:
                latch = self._idle[-1]
                del self._idle[-1]
                self._wakeup_pending = True
                latch.release()
            else:
                self._wakeup_pending = self._start(self._work)
        if not self._wakeup_pending and not self._watching:
            self._watching = self._start(self._watch)
            if not self._watching and time.monotonic() > self._retry_at + _RETRY_SECONDS:
                self._retry_later(0)

    def _retry_later(self, ticks: int) -> None:
        """Stand in for the watcher, on an event loop, while the system refuses threads."""
        started = self._started
        call_later_on_any(_RETRY_SECONDS, lambda: self._retry(ticks + 1 if self._started == started else 0))
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _retry(self, ticks: int) -> None:
        self._retry_at = math.inf
        self._wake_if_needed()
        with self._lock:
            if not self._queue or self._wakeup_pending or self._watching:
                self._retry_at = 0.0
                return
            self._retry_later(ticks)
        if ticks == _RETRY_TICKS:
            logger.warning("Tasks of %s are waiting, since the system allows no more threads.", self._name)
        if ticks >= _RETRY_TICKS:
            self._refuse_queued()

    def _refuse_queued(self) -> None:
        with self._lock:
            tasks = [self._queue.popleft() for _ in range(len(self._queue))]
            if self._refuse is None:
                self._queue.extendleft(task for task in reversed(tasks) if not isinstance(task, GuardedTask))
        for task in tasks:
            try:
                if self._refuse is not None:
                    self._refuse(task)
                elif isinstance(task, GuardedTask):
                    task.fail(RpcdistError("This needs a thread, and the system allows this process no more."))
            except BaseException:
                logger.exception("Refusing a task of %s failed", self._name)

    def _start(self, body: Task) -> bool:
        thread = threading.Thread(target=body, name=self._name, daemon=True)
        if len(self._threads) > 2 * (len(self._running) + len(self._idle)):
            self._threads = set(filter(threading.Thread.is_alive, self._threads))
        self._threads.add(thread)
        try:
            thread.start()
        except (RuntimeError, MemoryError):  # the system has no more threads
            return False
        return True

    def _work(self) -> None:
        this_thread.role = self._role
        me, thread = threading.get_ident(), threading.current_thread()
        latch = new_latch()
        woken = True
        taken: list[Task] = []
        while True:
            with self._lock:
                if woken:
                    self._wakeup_pending = woken = False
                if self._uncounted:
                    self._uncounted.discard(me)
                if self._queue:
                    self._running[me] = self._started + 1  # register before counting, as `run_inline` does
                    if len(self._running) + len(self._inline_tasks) <= self._limit:
                        taken.append(self._queue.popleft())
                        self._started += 1
                if not taken:
                    self._running.pop(me, None)
                    if thread in self._draining:
                        return
                    self._idle.append(latch)
                if self._queue and not self._wakeup_pending:
                    self._wake_thread()
            if taken:
                self._run_task(taken)
            elif self._sleep(latch):
                woken = True
            else:
                return

    def _run_task(self, taken: list[Task]) -> None:
        """The task is dropped here too, where the finalizers of what it held may wait."""
        try:
            taken.pop()()
        except BaseException:
            logger.exception("A task on %s failed", self._name)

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
                is_stuck = not self._wakeup_pending and stalled_ticks >= _OVERLOAD_TICKS
                has_room = len(self._running) < _SLOTS + len(self._uncounted)  # so the system refused the thread
            if is_stuck and (self._refuse or has_room):
                self._refuse_queued()
