import pytest

pytest.register_assert_rewrite("jobs", "observe")
