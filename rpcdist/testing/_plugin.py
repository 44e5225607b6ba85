"""The `ranks` and `requires` markers."""

from functools import partial

import pytest

from rpcdist._base.capabilities import capability
from rpcdist.testing._ranks import run_ranks

_PARAMETER = "_rpcdist_ranks"


def requires(*names: str) -> pytest.MarkDecorator:
    """Skip the test, with the reason, unless `rpcdist.capabilities()` has all of these."""
    return pytest.mark.requires(*names)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(*sizes, **options): run the test on each of these numbers of ranks")
    config.addinivalue_line("markers", "requires(*names): skip the test unless rpcdist.capabilities() has them all")


def pytest_runtest_setup(item: pytest.Item) -> None:
    for marker in item.iter_markers("requires"):
        for name in marker.args:
            if not (found := capability(name)):
                raise pytest.skip.Exception(f"requires {name}: {found.reason}", _use_item_location=True)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        if not marker.args:
            pytest.fail(f"{metafunc.definition.nodeid}: say how many ranks, as in ranks(2, 3)", pytrace=False)
        # The function is taken now, since plugins for asyncio later put a wrapper in its place.
        metafunc.fixturenames.append(_PARAMETER)
        cases = [pytest.param((n, metafunc.function), id=f"{n}ranks") for n in marker.args]
        metafunc.parametrize(_PARAMETER, cases)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    n, function = pyfuncitem.callspec.params[_PARAMETER]  # type: ignore[misc]
    fixtures = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    instance = () if pyfuncitem.instance is None else (pyfuncitem.instance,)
    run_ranks(n, partial(function, *instance, **fixtures), **marker.kwargs)  # type: ignore[has-type]
    return True
