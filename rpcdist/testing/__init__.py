"""Test code on several real ranks. A pytest plugin: opt in with `pytest_plugins = ["rpcdist.testing"]`.

PYTEST_DONT_REWRITE, so that importing this before pytest does is no cause for a warning.
"""

from rpcdist.testing._plugin import pytest_configure as pytest_configure
from rpcdist.testing._plugin import pytest_generate_tests as pytest_generate_tests
from rpcdist.testing._plugin import pytest_pyfunc_call as pytest_pyfunc_call
from rpcdist.testing._plugin import pytest_runtest_setup as pytest_runtest_setup
from rpcdist.testing._plugin import requires
from rpcdist.testing._ranks import Ranks, RanksFailed, run_ranks

__all__ = ["Ranks", "RanksFailed", "requires", "run_ranks"]

Ranks.__module__ = RanksFailed.__module__ = __name__
