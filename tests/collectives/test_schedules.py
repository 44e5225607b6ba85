"""The schedules and the cost model, in a simulation."""

import gc
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpcdist._collectives.schedules import check, costs, folds, relays
from tests.collectives import simulation

pytestmark = pytest.mark.once

MIB = 1 << 20

any_hosts = st.one_of(
    st.lists(st.integers(0, 5), min_size=2, max_size=40),
    st.lists(st.integers(1, 40), min_size=1, max_size=4)
    .map(lambda sizes: [host for host, size in enumerate(sizes) for _ in range(size)])
    .filter(lambda hosts: len(hosts) > 1),
)


def hosts_of(size, each):
    return [rank // each for rank in range(size)]


@st.composite
def groups(draw):
    """Return the hosts, the senders and the receivers of a group or an intergroup, in any order."""
    hosts = draw(any_hosts)
    ranks = tuple(draw(st.just(range(len(hosts))) | st.permutations(range(len(hosts)))))
    left = draw(st.just(0) | st.integers(1, len(hosts) - 1))
    return (hosts, ranks[:left], ranks[left:]) if left else (hosts, ranks, ranks)


@given(any_hosts)
def test_the_argument_check_tells_everyone_everything_in_log_steps(hosts):
    report = simulation.argument_check(hosts)
    assert 2 ** (report.steps - 2 * (len(set(hosts)) > 1)) < 2 * len(hosts)


@given(groups(), st.sampled_from(list(relays.PATTERNS)), st.data())
def test_a_relay_brings_each_part_to_each_receiver_once_and_into_each_host_once(group, pattern, data):
    hosts, senders, receivers = group
    origins = data.draw(st.lists(st.sampled_from(senders), min_size=1, unique=True))
    report = simulation.spreading(hosts, origins, receivers, 1, pattern)
    reached = {hosts[rank] for rank in receivers}
    assert report.leaving.total() == sum(len(reached - {hosts[origin]}) for origin in origins)


@given(groups(), st.sampled_from([*folds.RUNS, *folds.UNORDERED]), st.sampled_from(list(relays.PATTERNS)), st.data())
def test_a_reduction_folds_in_rank_order_for_all_its_receivers(group, folding, relaying, data):
    hosts, senders, receivers = group
    receivers = data.draw(st.just(receivers) | st.sampled_from(receivers).map(lambda root: [root]))
    is_exact = folding in folds.UNORDERED
    simulation.reduction(hosts, senders, {len(senders): receivers}, 1, is_exact, algorithm=(folding, relaying))


@given(any_hosts, st.sampled_from(list(folds.RUNS)), st.sampled_from([0, 1]), st.data())
def test_a_scan_gives_each_rank_its_prefix(hosts, folding, skipped, data):
    ranks = data.draw(st.just(list(range(len(hosts)))) | st.permutations(range(len(hosts))))
    receivers = {index + 1: [rank] for index, rank in enumerate(ranks[skipped:])}
    simulation.reduction(hosts, ranks[: len(receivers)], receivers, 1, algorithm=(folding, "chain"))


@pytest.mark.parametrize("nbytes", [4 * MIB, 64 * MIB, 4096 * MIB])
@pytest.mark.parametrize("count", [2, 3, 4, 8])
def test_large_data_leaves_a_host_no_more_often_than_it_must(count, nbytes):
    reports = dict(simulation.operations(hosts_of(4 * count, 4), nbytes))
    leaving = {name: max(report.leaving.values()) / nbytes for name, report in reports.items()}
    assert leaving["all_reduce"] <= min(2, count - 1) and leaving["all_reduce of integers"] <= min(2, count - 1)
    assert leaving["broadcast"] <= (1 if count == 2 or nbytes > 4 * MIB else 2)
    assert leaving["all_gather"] <= (count - 1) / count


@pytest.mark.parametrize("hosts", [[0] * 4, [0] * 16, list(range(4))])
def test_a_small_group_on_one_host_or_with_a_host_each_sends_directly(hosts):
    topology, size = simulation.report_for(hosts).topology, len(hosts)
    for nbytes in (MIB, 512 * MIB):
        for choices in (
            costs.of_reduction(topology, topology.ranks, {size: topology.ranks}, nbytes, False, False),
            costs.of_spreading(topology, nbytes, nbytes // size),
        ):
            assert costs.cheapest(choices, simulation.CHUNK_BYTES) == (costs.DIRECT,)


@pytest.fixture
def no_collections():
    """The plans of all the ranks are in this one process, and would be scanned again and again."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.big(gib=4)
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize(
    ("size", "nbytes"), [(1024, 300 << 10), (1024, 16 * MIB), (1024, 1024 * MIB), (8192, 64 * MIB)]
)
def test_a_large_group_needs_few_connections(size, nbytes):
    hosts = hosts_of(size, 8)
    partners = simulation.argument_check(hosts).peers
    for name, report in simulation.operations(hosts, nbytes):
        assert max(len(peers | partners[rank]) for rank, peers in report.peers.items()) <= 64, name


@given(st.integers(17, 300), st.data())
def test_a_revocation_gets_around_stalled_members(size, data):
    ranks = range(size)
    stalled = data.draw(st.sets(st.integers(1, size - 1), max_size=size.bit_length()))
    told, fresh = {0}, {0}
    while fresh:
        fresh = set(itertools.chain(*(check.neighbours(ranks, rank) for rank in fresh - stalled))) - told
        told |= fresh
    assert told >= set(ranks) - stalled
    assert len(check.neighbours(ranks, 0)) <= 2 * size.bit_length()
