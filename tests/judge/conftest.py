import functools

import httpcore2
import pytest
import tenacity

from tests.support.provider import Provider

_tls_context = functools.cache(httpcore2.default_ssl_context)


@pytest.fixture(autouse=True)
def shared_tls_context(monkeypatch):
    """Loading the root certificates for each new client would take most of a short test's time."""
    monkeypatch.setattr(httpcore2, "default_ssl_context", _tls_context)


@pytest.fixture
def provider():
    with Provider() as running:
        yield running


@pytest.fixture
def impatient(monkeypatch):
    """Backoffs and the pause between half-open calls shrink to milliseconds."""
    monkeypatch.setattr("judgeloop_judge.backends.api._BACKOFF", tenacity.wait_fixed(0.005))
    monkeypatch.setattr("judgeloop_judge.backends.api._NO_QUOTA_WAIT_SECONDS", 0.005)
    monkeypatch.setattr("judgeloop_judge.backends.rate_limiter._UNNAMED_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr("judgeloop_judge.backends.rate_limiter.HALF_OPEN_SECONDS", 0.02)
