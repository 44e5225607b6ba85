"""What a release promises. A line of the pinned lists may be added, or gain optional arguments, but never go."""

import argparse
import importlib
import inspect
import pkgutil
import sys

import pytest

import rpcdist
from rpcdist._base.config import VARIABLES
from rpcdist._cli.main import COMMANDS
from rpcdist._coordinator.v1 import coordinator_pb2
from rpcdist.testing import requires
from tests.docs.reference import MADE_BY_RPCDIST, MODULES
from tests.programs import ROOT, finished

PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__await__", "__eq__", "__hash__", "__bool__"}


def pinned(name):
    return (ROOT / "tests/public_api" / f"{name}.txt").read_text().splitlines()


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([p for p in parameters if p.name != "self"]))
    return text + " async" * inspect.iscoroutinefunction(function)


def is_ours(obj):
    return obj.__module__.startswith("rpcdist")


def members(path, cls):
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    for name in sorted(name for name in names if name[0] != "_" or name in PROTOCOLS):
        member = getattr(cls, name)
        yield f"{path}.{name}{signature(member) if name[0] != '_' and inspect.isfunction(member) else ''}"


def surface(modules):
    for module in map(importlib.import_module, modules):
        for name in sorted(module.__all__):
            path, obj = f"{module.__name__}.{name}", getattr(module, name)
            if not inspect.isclass(obj):
                yield path + ("" if inspect.ismodule(obj) else signature(obj))
                continue
            callable_ = name not in MADE_BY_RPCDIST and inspect.isfunction(obj.__init__) and is_ours(obj.__init__)
            bases = [base.__name__ for base in obj.__bases__ if base is not object and "._" not in base.__module__]
            yield " ".join([f"class {path}{signature(obj.__init__) if callable_ else ''}", *(f"< {b}" for b in bases)])
            yield from members(path, obj)


def outside_python():
    for name, (command, _) in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        command.configure(parser)
        yield from (f"rpcdist {name} {flag}" for flag in sorted(parser._option_string_actions))
    yield from (f"${name}" for name in sorted(VARIABLES))
    for service in coordinator_pb2.DESCRIPTOR.services_by_name.values():
        yield from (f"/{service.full_name}/{method.name}" for method in service.methods)


def test_the_names_and_signatures():
    assert list(surface(name for name in MODULES if "torch" not in name)) == pinned("rpcdist")


@requires("torch")
def test_the_names_and_signatures_for_torch():
    assert list(surface(name for name in MODULES if "torch" in name)) == pinned("torch")


def test_the_options_variables_and_grpc_methods():
    assert list(outside_python()) == pinned("interfaces")


def test_no_other_module_is_public():
    paths = (path.relative_to(ROOT).with_suffix("") for path in (ROOT / "rpcdist").rglob("*.py"))
    modules = {".".join(path.parts).removesuffix(".__init__") for path in paths}
    also_in_torch = {"rpcdist.torch", "rpcdist.torch.nn.api", "rpcdist.torch.nn.api.remote_module"}
    assert {name for name in modules if "._" not in name} == {*MODULES, *also_in_torch}


def test_the_package_shows_only_what_it_exports():
    subpackages = {module.name for module in pkgutil.iter_modules(rpcdist.__path__)}
    assert {name for name in vars(rpcdist) if name[0] != "_"} - subpackages <= set(rpcdist.__all__)


def test_importing_the_package_loads_no_extra():
    loaded = finished(sys.executable, "-c", "import sys, rpcdist; print(*sys.modules)").stdout.split()
    assert "rpcdist.aio" in loaded
    assert not {"torch", "mpi4py", "ml_dtypes", "prometheus_client", "pytest"} & set(loaded)


def public_names(obj):
    return {name for name in dir(obj) if name[0] != "_"}


@pytest.mark.ranks(2)
def test_what_a_job_hands_out():
    world, store = rpcdist.world(), rpcdist.store()
    across = world.intergroup([0], [1])
    assert public_names(world) == public_names(rpcdist.Group)
    assert public_names(across) == public_names(rpcdist.InterGroup) | {"local"}
    assert public_names(store) == public_names(rpcdist.Store) | {"aio"}
    for obj in (world, across, store):
        methods = {name for name in public_names(obj) if inspect.ismethod(getattr(obj, name))}
        assert public_names(obj.aio) == methods
        assert all(signature(getattr(obj.aio, name)) == signature(getattr(obj, name)) for name in methods)
    assert public_names(rpcdist.remote(0, int)) == public_names(rpcdist.RRef)
    futures = [
        rpcdist.rpc_async(0, int),
        world.aio.barrier(),
        world.aio.send(1, world.rank),
        world.aio.recv(world.rank),
    ]
    assert [public_names(future) for future in futures] == [public_names(rpcdist.Future)] * len(futures)
    assert set(rpcdist.capabilities()) == {"fp16", "bf16", "mpi", "shm", "torch", "cuda", "ipv6", "speedups"}
    assert public_names(rpcdist.capabilities()["fp16"]) == {"name", "reason"}
    assert set(rpcdist.stats()) == {
        "calls_in_flight",
        "calls_being_served",
        "owned_rrefs",
        "held_rrefs",
        "bytes_sent",
        "bytes_received",
    }
