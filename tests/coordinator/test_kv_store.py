import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpcdist._coordinator.protocol.errors import Refused
from rpcdist._coordinator.protocol.limits import MAX_KEY_BYTES, MAX_KEYS, MAX_TOTAL_BYTES, MAX_VALUE_BYTES
from rpcdist._coordinator.state import kv_store as module


@given(st.lists(st.tuples(st.sampled_from(["", "a", "é"]), st.none() | st.binary(max_size=9))))
def test_it_counts_its_bytes(steps):
    store, model = module.KeyValueStore(), {}
    for key, value in steps:
        if value is None:
            assert store.delete(key) == (model.pop(key, None) is not None)
        else:
            store.set(key, value)
            model[key] = value
    assert store.values == model
    assert store.nbytes == sum(len(key.encode()) + len(value) for key, value in model.items())


def test_the_limits_on_one_entry():
    store = module.KeyValueStore()
    store.set("k" * MAX_KEY_BYTES, bytes(MAX_VALUE_BYTES))
    for key, value in [("k" * (MAX_KEY_BYTES + 1), b""), ("k", bytes(MAX_VALUE_BYTES + 1))]:
        with pytest.raises(Refused, match="at most"):
            store.set(key, value)
    assert len(store.values) == 1


@pytest.mark.parametrize(("count", "size"), [(MAX_KEYS, 0), (MAX_TOTAL_BYTES // MAX_VALUE_BYTES, MAX_VALUE_BYTES - 6)])
def test_a_full_one_takes_changes_but_no_more(count, size):
    store, value = module.KeyValueStore(), bytes(size)
    for number in range(count):
        store.set(f"{number:06}", value)
    with pytest.raises(Refused, match="delete some"):
        store.set("+", b"")
    store.set("000000", value)
    store.delete("000001")
    store.set("+", b"")
    assert len(store.values) == count
