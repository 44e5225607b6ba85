"""Which of users' code may wait: whatever rpcdist calls or drops on purpose."""

import _thread
import gc
import logging
import threading
from functools import partial

import pytest

import rpcdist
from rpcdist import Future, RpcdistError, RRef, remote, rpc_async, rpc_sync
from rpcdist._api import current
from rpcdist._rpc.server import dispatch
from rpcdist._runtime import interrupts, promise
from rpcdist._runtime.loop_thread import call_on
from rpcdist._runtime.pools import operation_pool
from tests.rpc import kit

pytestmark = pytest.mark.usefixtures("on_rank_0")


def try_waiting(*_):
    try:
        kit.note(rpc_sync(2, str, ("waited",)))
    except RpcdistError as error:
        kit.note(str(error))


def check_waited(rank):
    assert kit.eventually(lambda: kit.notes if rank == 0 else rpc_async(rank, lambda: kit.notes).wait()) == ["waited"]
    rpc_async(rank, kit.reset).wait()


class Waits:
    """It waits when it is dropped on the given rank."""

    def __init__(self, rank):
        self.rank = rank

    def __call__(self, *_):
        pass

    def __del__(self):
        if rpcdist.get_worker_info().id == self.rank:
            try_waiting()


@pytest.mark.parametrize("call", [rpc_sync, rpc_async, remote])
def test_the_finalizer_of_a_served_function(call):
    call(1, Waits(1))
    check_waited(1)


@pytest.mark.parametrize("dropped", ["callback", "result"])
def test_the_finalizer_of_what_a_callback_leaves(dropped):
    future = rpc_async(1, kit.at_gate, (Waits(None), dropped))
    if dropped == "callback":
        future.add_done_callback(Waits(0))
    else:
        future.add_done_callback(lambda done: setattr(done.value(), "rank", 0))
    del future
    kit.open_gate(1, dropped)
    check_waited(0)


def with_waiting_log_handler(action):
    handler = logging.Handler()
    handler.emit = try_waiting
    logging.getLogger("rpcdist").addHandler(handler)
    try:
        action()
    finally:
        logging.getLogger("rpcdist").removeHandler(handler)
    kit.take_log("Nobody waited")


def test_a_log_handler():
    with_waiting_log_handler(lambda: Future().set_exception(KeyError()))
    assert kit.notes == ["waited"]


def test_not_a_log_handler_that_a_finalizer_of_ours_calls_in_the_middle_of_our_work():
    future, failures = Future(), [promise.failure(KeyError())]
    promise.listen(future, failures.clear)
    with_waiting_log_handler(partial(future.set_result, 1))
    assert "cannot run here" in kit.notes[0]


def test_a_generator_of_keys():
    rpcdist.store().set("key", "")
    rpcdist.store().wait(try_waiting() or key for key in ["key"])
    assert kit.notes == ["waited"]


def test_a_thread_from_c_while_another_thread_starts():
    threading._limbo[test_a_generator_of_keys] = None
    try:
        _thread.start_new_thread(try_waiting, ())
        check_waited(0)
    finally:
        del threading._limbo[test_a_generator_of_keys]


def test_the_stack_beneath_a_notebooks_cell_is_not_read():
    shell = {"__name__": "IPython.core.interactiveshell"}
    exec(compile("def run_code(cell): return cell()", "a stand-in for interactiveshell.py", "exec"), shell)
    future, found = Future(), []
    for run in (lambda cell: cell()), shell["run_code"], shell["run_code"]:
        promise.listen(future, lambda run=run: found.append(run(lambda: interrupts.is_interrupting(0))))
    future.set_result(1)
    assert found == [True, False, False]


def test_references_that_are_dropped_together_wake_the_io_loop_once():
    worker, rrefs, gate = current.get(), [RRef(n) for n in range(100)], threading.Lock()
    gc.collect()
    with gate:
        call_on(worker._transport.loop, lambda: (kit.note("held"), gate.acquire()))
        kit.eventually(lambda: kit.notes)
        scheduled, batch_due = [], worker.rrefs._batch_due
        schedule = batch_due.default_factory
        batch_due.default_factory = lambda: scheduled.append(schedule())
        rrefs.clear()
        batch_due.default_factory = schedule
    assert len(scheduled) == 1


def test_a_reply_that_is_handed_off_fails_if_no_thread_can_be_had():
    tasks, replies, error = [], [], RpcdistError("no thread")
    operation_pool.submit = tasks.append
    try:
        dispatch._hand_off(lambda *reply: replies.append(reply), Future())
    finally:
        del operation_pool.submit
    tasks[0].fail(error)
    assert replies == [(None, error)]
