import pytest

from tests.support.made_up_run import MadeUpRun


@pytest.fixture
def run(tmp_path):
    """Six steps of four groups of four samples, with an alarm and a second opinion."""
    run = MadeUpRun(tmp_path / "run")
    run.add_alarm((5, 17, 2), (4, 12, 0))
    run.add_opinion(3, 9, 1)
    return run
