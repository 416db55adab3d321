import pytest
import tenacity

from tests.support.provider import Provider


@pytest.fixture
def provider():
    with Provider() as running:
        yield running


@pytest.fixture
def impatient(monkeypatch):
    """Backoffs and the pause between probes shrink to milliseconds."""
    monkeypatch.setattr("judgeloop_judge.backends.api._BACKOFF", tenacity.wait_fixed(0.005))
    monkeypatch.setattr("judgeloop_judge.backends.gate._UNNAMED_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr("judgeloop_judge.backends.gate.PROBE_SECONDS", 0.02)
