import datetime

import pytest
import trustme

from rpcdist._base.config import load_config
from rpcdist._base.errors import AuthenticationError, ConfigError
from tests.transport import certificates

from .test_join import seated

CA, OTHER_CA = trustme.CA(), trustme.CA()


@pytest.fixture
def issue(tmp_path_factory):
    def issue(*names, by=CA, trusting=CA, **options):
        return certificates.issue(by, trusting, tmp_path_factory.mktemp("tls"), names, **options)

    return issue


def test_any_name_will_do_also_for_a_successor(threads, issue):
    settings = [
        issue("a.invalid"),
        issue("*.b.invalid", by=CA.create_child_ca()),
        issue("192.0.2.77"),
        issue("fd77::1"),
        issue("f.invalid"),
    ]
    workers = threads.start(len(settings), each=settings)
    workers[-1].session.store.set("key", "value").wait()
    for rank in range(len(settings) - 2):
        workers.pop(0).session.close("it left")
        for worker in workers:
            assert worker.expect("lost") == (rank, "it left")
        for round_ in [
            threads.pool.submit(w.session.join_round, rank, False, 1e99, threads.cancelled) for w in workers
        ]:
            round_.result()  # so all have moved
    threads.shut_down(*workers)
    assert [worker.events for worker in workers] == [[], []]


def test_those_that_differ_are_told_how(threads, issue, log):
    good = issue("a.invalid")
    host = threads.join(0, 2, good)
    seated(log, 1, 2)
    long_ago = {"not_before": datetime.datetime(2001, 1, 1), "not_after": datetime.datetime(2002, 1, 1)}
    for settings, complaint in [
        ({}, "demands TLS"),
        (issue("b.invalid", by=OTHER_CA), "refused the certificate"),
        (issue("b.invalid", **long_ago), "refused the certificate"),
        (issue("b.invalid", trusting=OTHER_CA), "not trusted"),
        ({**good, "RPCDIST_TOKEN": "wrong"}, "same token"),
    ]:
        with pytest.raises(AuthenticationError, match=complaint):
            threads.join(1, 2, settings).result()
    assert threads.join(1, 2, good).result().roster == host.result().roster


def test_a_worker_never_falls_back_to_plain(threads, issue, log):
    threads.join(0, 2)
    seated(log, 1, 2)
    with pytest.raises(AuthenticationError, match="does not use TLS"):
        threads.join(1, 2, issue("b.invalid")).result()


def test_a_daemon(cluster, threads, issue):
    cluster.environ |= issue("daemon.invalid")
    daemon, address = cluster.daemon()
    threads.shut_down(*threads.start(2, {"RPCDIST_COORDINATOR": address, **issue("b.invalid")}))
    with pytest.raises(AuthenticationError, match="demands TLS"):
        threads.join(0, 1, {"RPCDIST_COORDINATOR": address}).result()
    with pytest.raises(AuthenticationError, match="refused the certificate"):
        threads.join(0, 1, {"RPCDIST_COORDINATOR": address, **issue("b.invalid", by=OTHER_CA)}).result()
    daemon.terminate()
    assert all(b" INFO " in line for line in daemon.communicate()[1].splitlines())  # no peer can fill its log


def test_files_are_checked_when_read(threads, issue):
    good, other = issue("a.invalid"), issue("b.invalid")
    for name, value in [
        ("RPCDIST_TLS_CA", ""),
        ("RPCDIST_TLS_CA", good["RPCDIST_TLS_KEY"]),
        ("RPCDIST_TLS_CERT", good["RPCDIST_TLS_CERT"] + ".absent"),
        ("RPCDIST_TLS_KEY", other["RPCDIST_TLS_KEY"]),
    ]:
        with pytest.raises(ConfigError) as caught:
            load_config(rank=0, world_size=1, environ={**threads.environ, **good, name: value})
        assert caught.value.variables == (name,)
