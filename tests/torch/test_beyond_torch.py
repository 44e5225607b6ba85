"""What the layer adds to torch's API, and what it refuses."""

import asyncio
import dataclasses
import gc
import logging
import logging.handlers
import pickle
import threading
import traceback
import warnings
import weakref

import pytest
import torch

import rpcdist
from rpcdist.torch import autograd, nn, optim, rpc
from rpcdist.torch._errors import as_torch_raises
from rpcdist.torch.rpc._futures import Future
from tests.torch.programs import Refused, held, pass_through, permit, ramp, same, soon, throw


def test_futures_and_references_can_be_awaited(on_rank0):
    async def check():
        chained = rpc.rpc_async(1, same, (1,)).then(lambda done: done.value() + 1)
        assert await asyncio.gather(chained, rpc.remote(2, same, (3,))) == [2, 3]
        assert torch.futures.wait_all([chained]) == [2]
        with pytest.raises(Refused):
            await rpc.rpc_async(1, throw, (Refused,))
        pending = rpc.rpc_async(1, held, (0,))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pending, 0.01)
        with pytest.raises(RuntimeError) as cancelled:
            torch.futures.wait_all([pending])
        assert type(cancelled.value).__name__ == "CancelledError"
        await rpc.rpc_async(1, permit)

    on_rank0(check)


async def test_torch_sees_the_end_of_a_future_that_a_task_and_a_thread_both_wait_for():
    future = Future(rpcdist.Future())
    collected = torch.futures.collect_all([future])
    waiters = asyncio.gather(future, asyncio.to_thread(future.wait))
    while not (future._retrieved and future._has_waiter):
        await asyncio.sleep(0.001)
    future.set_result(1)
    assert await waiters == [1, 1]
    assert soon(collected.done)


@rpc.functions.async_execution
def fail_through_a_torch_future():
    future = torch.futures.Future()
    future.set_exception(Refused("later"))
    return future


@rpc.functions.async_execution
def no_future():
    return 1


def test_async_execution_failures_inside_and_outside_a_context(on_rank0):
    def fail():
        with pytest.raises(Refused, match="later"):
            rpc.rpc_sync(1, fail_through_a_torch_future)
        with pytest.raises(TypeError, match="no_future is marked async_execution"):
            rpc.rpc_sync(1, no_future)
        gate = rpc.remote(1, threading.Event)
        with pytest.raises(rpcdist.RpcTimeoutError, match=r"^pass_through on worker1"):
            rpc.rpc_sync(1, pass_through, (gate,), timeout=0.01)
        gate.rpc_sync().set()

    def check():
        fail()
        with autograd.context():
            fail()

    on_rank0(check)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@pytest.mark.parametrize(
    "error", [KeyError("key"), FileNotFoundError(2, "No file", "x"), ImportError("no", name="m"), Frozen(3)], ids=repr
)
def test_an_error_keeps_its_class_text_and_facts_and_gains_runtime_error(error):
    kind, text = type(error), traceback.format_exception_only(error)
    facts = {name: getattr(error, name, None) for name in ("args", "filename", "errno", "name", "code")}
    recast = as_torch_raises(error)
    assert isinstance(recast, kind) and isinstance(recast, RuntimeError)
    assert traceback.format_exception_only(recast) == text
    assert {name: getattr(recast, name, None) for name in facts} == facts


def test_a_failed_future_does_not_keep_the_frames_that_saw_it(on_rank0):
    def fail(wait):
        marker, future = torch.zeros(1), rpc.rpc_async(1, throw, (ValueError,))
        with pytest.raises(ValueError, match="on purpose"):
            wait(future)
        return weakref.ref(marker)

    def check():
        markers = [fail(lambda future: future.wait()), fail(lambda future: torch.futures.wait_all([future]))]
        assert soon(lambda: gc.collect() >= 0 and all(marker() is None for marker in markers))

    on_rank0(check)


def test_the_error_for_an_unknown_worker_shows_a_public_name(on_rank0):
    def check():
        for call in (rpc.rpc_sync, lambda *args: rpc.rpc_sync(1, rpc.rpc_sync, args)):
            with pytest.raises(ValueError, match="nobody") as caught:
                call("nobody", int)
            for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
                assert isinstance(error, RuntimeError)
                shown = "".join(traceback.format_exception_only(error))
                assert shown.startswith("rpcdist.RpcdistError: ")
                assert "UnknownWorkerError:" not in shown

    on_rank0(check)


def test_only_a_failure_that_nobody_saw_is_logged(on_rank0):
    def check():
        log = logging.handlers.BufferingHandler(100)
        logging.getLogger("rpcdist").addHandler(log)
        try:
            with pytest.raises(KeyError):
                torch.futures.wait_all([rpc.rpc_async(1, throw, (KeyError,))])
            rpc.rpc_async(1, throw, (Refused,))
            assert soon(lambda: gc.collect() >= 0 and log.buffer)
            assert ["Refused: on purpose" in record.getMessage() for record in log.buffer] == [True]
        finally:
            logging.getLogger("rpcdist").removeHandler(log)

    on_rank0(check)


def test_an_optimizer_leaves_alone_the_parameters_that_the_pass_did_not_reach(on_rank0):
    def check():
        mine, used, unused = rpc.RRef(ramp(2)), rpc.remote(1, ramp, (2,)), rpc.remote(2, ramp, (2,))
        mine.local_value().grad = earlier = torch.full((2,), 100.0)
        optimizer = optim.DistributedOptimizer(Descent, [mine, used, unused])
        with autograd.context() as context_id:
            autograd.backward(context_id, [(used.to_here() + mine.to_here()).sum()])
            optimizer.step(context_id)
        assert [each.to_here().tolist() for each in (mine, used, unused)] == [[-2, 0], [-2, 0], [-1, 1]]
        assert mine.local_value().grad is earlier

    on_rank0(check)


class Descent:
    """Unlike torch's optimizers, it does not take seconds to import."""

    def __init__(self, parameters):
        self.parameters = parameters

    def step(self):
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.data -= parameter.grad


def test_torchscript_and_the_rpc_profiler_are_refused(on_rank0):
    def check():
        warnings.simplefilter("ignore")
        script = torch.jit.CompilationUnit("def doubled(x: int):\n    return 2 * x\n").doubled
        for call in (rpc.rpc_sync, rpc.rpc_async, rpc.remote):
            with pytest.raises(RuntimeError, match="doubled is TorchScript"):
                call(1, script, (1,))
        with pytest.raises(RuntimeError, match="legacy profiler"), torch.autograd.profiler_legacy.profile():
            rpc.rpc_sync(1, same, (1,))

    on_rank0(check)


@pytest.mark.parametrize(
    ("module", "name", "reason"),
    [
        (rpc, "_set_rpc_timeout", "private names"),
        (rpc, "enable_gil_profiling", "profiler"),
        (autograd, "_get_debug_info", "private names"),
        (optim, "ZeroRedundancyOptimizer", "import the rest from torch.distributed"),
        (nn, "functional", "import the rest from torch.distributed"),
    ],
)
def test_absent_names_say_why(module, name, reason):
    with pytest.raises(AttributeError, match=reason):
        getattr(module, name)


@pytest.mark.parametrize("module", [rpc, rpc.functions, autograd, optim, nn, nn.api.remote_module])
def test_a_module_shows_only_what_it_exports(module):
    shown = {name for name in vars(module) if name[0] != "_"}
    assert shown - {"api"} == set(module.__all__)


def test_private_options_are_refused():
    with pytest.raises(rpcdist.ConfigError, match="RPCDIST_TRANSPORT=tcp"):
        rpc.TensorPipeRpcBackendOptions(_transports=["uv"])
