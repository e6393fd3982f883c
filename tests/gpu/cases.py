"""Cases that a card runs in no time, and that would take the interpreter too long."""

import pytest

from tests.conftest import needs_gpu


def on_a_card(*cases):
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=needs_gpu) for row in rows]
