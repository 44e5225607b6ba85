"""Gives the ranks pytest's detailed assertion messages, in the modules where the test's process has them."""

import ast
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType

from _pytest.assertion.rewrite import rewrite_asserts


def rewritten_modules() -> dict[str, str]:
    """The files of the test modules and their helpers, by module name."""
    found = {}
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        path = names.get("__file__")
        # pytest also rewrites every package that has a plugin, which would take a rank seconds.
        if "@pytest_ar" in names and path and not name.startswith("rpcdist."):
            installed = "site-packages" in path or "dist-packages" in path
            if not installed or "test" in os.path.basename(path):
                found[name] = path
    return found


class RewritingFinder:
    """An entry for `sys.meta_path`. Any thread may use it."""

    def __init__(self, paths: dict[str, str]) -> None:
        self._paths = paths

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if file := self._paths.get(name):
            return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))
        return None


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)
