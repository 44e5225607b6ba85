"""Builds the optional C module. The rest of the package's description is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

speedups = Extension(
    "rpcdist._speedups._c",
    sorted(glob("rpcdist/_speedups/*.c")),
    depends=sorted(glob("rpcdist/_speedups/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", None)],
    # A fused multiply-add would give other bits than a worker without the module gets.
    extra_compile_args=["-std=c11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-Wall", "-Wextra"],
    py_limited_api=True,
    optional=True,
)

setup(ext_modules=[speedups] if sys.platform == "linux" else [], options={"bdist_wheel": {"py_limited_api": "cp311"}})
