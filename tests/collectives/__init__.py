import pytest

pytest.register_assert_rewrite("tests.collectives.contract", "tests.collectives.support")
