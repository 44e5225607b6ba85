import copy
import gc
import pickle
import random
import weakref

import numpy as np
import pytest

import rpcdist
from rpcdist import RpcdistError, RRef, remote, rpc_async, rpc_sync
from tests.rpc import kit
from tests.rpc.test_calls import FORMS, every_form

pytestmark = pytest.mark.usefixtures("on_rank_0")


class Counter:
    def __init__(self, count=0):
        self.count = count
        weakref.finalize(self, kit.note, "freed")

    def add(self, n=1):
        self.count += n
        return self.count

    async def add_later(self, n):
        return self.add(n)

    def __call__(self):
        return self.count


def test_a_reference_knows_its_owner():
    rref = remote("worker1", list, ("ab",))
    assert (rref.owner(), rref.owner_name(), rref.is_owner()) == (rpcdist.get_worker_info(1), "worker1", False)
    assert rpc_sync(1, lambda: (rref.is_owner(), rref.local_value())) == (True, ["a", "b"])
    with pytest.raises(RpcdistError, match="Only the owner, worker1"):
        rref.local_value()


async def test_a_local_object_is_wrapped_not_copied():
    value = [1]
    rref = RRef(value)
    assert rref.is_owner() and rref.local_value() is rref.to_here() is await rref is value
    await rpc_async(1, lambda: rref.rpc_sync().append(2))
    assert value == [1, 2]


async def test_proxies_call_methods_of_the_value():
    rref = remote(1, Counter, (10,))
    assert rref.rpc_sync().add() == 11
    assert await rref.rpc_async().add(n=2) == 13
    assert await rref.remote().add(3) == 16
    assert rref.rpc_sync().add_later(4) == 20
    assert rref.rpc_sync()() == 20
    with pytest.raises(AttributeError, match="no attribute 'subtract'"):
        rref.rpc_sync().subtract(1)


def test_a_reference_is_usable_before_its_value_exists():
    rref = remote(1, kit.at_gate, ("abc",))
    uses = [rref.rpc_async().upper(), rpc_async(2, RRef.to_here, (rref,)), rpc_async(1, RRef.local_value, (rref,))]
    chained = rref.remote().upper().remote().lower()
    with pytest.raises(rpcdist.RpcTimeoutError, match="to_here on worker1"):
        rref.to_here(timeout=0.02)
    kit.open_gate(1)
    assert [*rpcdist.wait_all(uses), chained.to_here()] == ["ABC", "abc", "abc", "abc"]


def test_every_use_raises_the_failure_of_the_creation():
    rref = remote(1, divmod, (1, 0))
    uses = rref.to_here, rref.to_here, rref.rpc_sync().count, rref.remote().count().to_here
    for use in (*uses, lambda: rpc_sync(2, rref.to_here), lambda: rpc_sync(1, rref.local_value)):
        with pytest.raises(ZeroDivisionError):
            use()


@every_form
def test_references_travel_in_arguments_and_results(form):
    rref = remote(2, int, ("7",))
    for padding in (b"", np.zeros(2**17)):
        back = FORMS[form](1, kit.echo, ({"refs": [rref, rref], "padding": padding},))["refs"]
        assert back == [rref, rref] and hash(back[0]) == hash(rref) and back[0].to_here() == 7
    made = FORMS[form](1, lambda: RRef("made"))
    assert made != rref and (made.owner().id, made.to_here()) == (1, "made")


def test_references_travel_in_exceptions_and_collectives():
    with pytest.raises(KeyError) as caught:
        rpc_sync(1, lambda: kit.throw(KeyError(RRef("inside"))))
    assert caught.value.args[0].to_here() == "inside"

    def gather():
        return [rref.to_here() for rref in rpcdist.world().all_gather(RRef(rpcdist.get_worker_info().id))]

    assert list(rpcdist.run_on_all(gather).values()) == [[0, 1, 2]] * 3


def test_the_value_lives_until_its_last_holder_lets_go():
    rref = remote(1, Counter)
    rpc_sync(2, kit.note, (rref,))
    del rref
    kit.eventually(lambda: rpcdist.stats()["held_rrefs"] == 0)
    assert rpc_async(1, lambda: kit.notes).wait() == []  # this follows the fork's delete on the control channel
    assert rpc_sync(2, lambda: kit.notes.pop().rpc_sync().add()) == 1
    kit.await_note(1, "freed")


def test_release_lets_go_at_once_and_spares_calls_already_made():
    rref = remote(1, lambda: kit.at_gate(Counter()))
    earlier = rref.rpc_async().add()
    rref.release()
    rref.release()
    for use in (rref.to_here, rref.rpc_async().add, lambda: rpc_sync(2, kit.echo, (rref,))):
        with pytest.raises(RpcdistError, match="released"):
            use()
    kit.open_gate(1)
    assert earlier.wait() == 1
    kit.await_note(1, "freed")


def test_calls_that_go_wrong_keep_no_reference_even_without_the_collector():
    def fail(rref):
        raise KeyError

    async def fail_later(rref):
        raise KeyError

    rpcdist.run_on_all(gc.disable)
    try:
        for call in FORMS.values():
            for func in (fail, fail_later):
                try:
                    call(1, func, (remote(2, int),))
                except KeyError:
                    pass
        with pytest.raises(TypeError):
            rpc_async(1, kit.echo, (RRef(1), (i for i in ())))
        unread = rpc_async(1, lambda: kit.at_gate(remote(2, int)))
        kit.await_note(1, "waiting")
        unread.cancel()
        kit.open_gate(1)
        kit.eventually(lambda: kit.stat(2, "owned_rrefs") == 0, 10)
    finally:
        rpcdist.run_on_all(gc.enable)


def test_only_rpcdist_may_pickle_a_reference():
    rref = RRef(1)
    with pytest.raises(TypeError, match="only by rpcdist"):
        pickle.dumps(rref)
    assert copy.deepcopy([rref])[0].to_here() == copy.copy(rref).to_here() == 1


def test_a_reference_shows_what_is_known_of_it():
    local, far, slow, bad = RRef([]), remote(1, int), remote(0, kit.at_gate), remote(0, divmod, (1, 0))
    with pytest.raises(ZeroDivisionError):
        bad.to_here()
    assert repr(local).endswith(" on worker0 (rank 0): list>") and repr(far).endswith(" on worker1 (rank 1)>")
    assert repr(slow).endswith(": pending>") and repr(bad).endswith(": failed>")
    far.release()
    assert repr(far).startswith("<rpcdist.RRef 0.") and repr(far).endswith(": released>")
    kit.open_gate(0)


async def pass_on(rref, route):
    return await (rpc_async(route[0], pass_on, (rref, route[1:])) if route else rref)


def forward_and_drop(count):
    """Each sender lets go of a reference right after it forwards it, so that DROPs race with GRANTs."""
    choose = random.Random(1).randrange
    for start in range(0, count, 1000):
        values = list(range(start, start + 1000))
        trips = [rpc_async(1, pass_on, (remote(choose(3), kit.echo, (i,)), [choose(3)])) for i in values]
        assert rpcdist.wait_all(trips) == values


def test_references_made_forwarded_and_dropped_are_all_freed_and_none_early():
    forward_and_drop(3000)
