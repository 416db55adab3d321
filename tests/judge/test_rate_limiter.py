"""The rate limiter against providers' different limits, in simulated time."""

import heapq
import itertools
import math
import random
from collections import deque

import pytest

from judgeloop_judge.backends.rate_limiter import (
    FAULTS_TO_OPEN_CIRCUIT,
    HALF_OPEN_SECONDS,
    RateLimiter,
    wait_as_asked,
)

QUOTA = 50
HINTS = {"exact": lambda wait: wait + 0.001, "whole seconds": math.ceil, "none": lambda wait: None}


# A provider's limit returns how long a call must wait, or 0 to take it.


def window(seconds):
    taken = {}

    def provider_limit(now, in_flight):
        taken[now // seconds] = taken.get(now // seconds, 0) + 1
        return seconds - now % seconds if taken[now // seconds] > QUOTA * seconds else 0

    return provider_limit


def bucket(seconds):
    empty_at = -math.inf

    def provider_limit(now, in_flight):
        nonlocal empty_at
        ready = max(empty_at, now - seconds) + 1 / QUOTA
        empty_at = ready if ready <= now else empty_at
        return max(0, ready - now)

    return provider_limit


def simulate(limiter, provider_limit, hint, latency, calls=3000):
    """Calls a second, the share of attempts refused, and the calls that ran out of their five retries."""
    rng, order = random.Random(0), itertools.count()
    queue, events = deque([0] * calls), []
    now, working, refused, lost = 0.3, 0, 0, 0

    def later(seconds, *event):
        heapq.heappush(events, (now + seconds, next(order), *event))

    while queue or events:
        opens = max(limiter.next_call_at(), now) if queue else math.inf
        if not events or opens < events[0][0]:
            now, retries = opens, queue.popleft()
            ticket = limiter.enter(now, 0)
            if wait := provider_limit(now, working):
                later(0.03, "refused", retries, ticket, hint(wait))
            else:
                working += 1
                later(latency * rng.uniform(0.8, 1.2), "answered", retries, ticket, None)
            continue
        now, _, kind, retries, ticket, wait = heapq.heappop(events)
        if kind == "retry":
            queue.appendleft(retries)
            continue
        if kind == "answered":
            working -= 1
            limiter.answered()
        else:
            refused += 1
            if limiter.throttled(now, ticket, wait):
                later(wait_as_asked(wait, 1) if wait else 0, "retry", retries, None, None)
            elif retries == 5:
                lost += 1
            else:
                later(
                    wait_as_asked(wait, retries + 1) if wait else 0.5 * 2**retries,
                    "retry",
                    retries + 1,
                    None,
                    None,
                )
        limiter.leave()
    return calls / now, refused / (calls + refused), lost


@pytest.mark.parametrize("latency", [0.1, 2])
@pytest.mark.parametrize(
    ("provider_limit", "seconds", "hint"),
    [
        *((window, 1, hint) for hint in HINTS),
        *((bucket, seconds, hint) for seconds in (1, 10) for hint in HINTS),
        *((window, 10, hint) for hint in ("exact", "whole seconds")),
    ],
)
def test_unknown_quota_is_nearly_filled_with_few_refusals(provider_limit, seconds, hint, latency):
    rate, refused, lost = simulate(
        RateLimiter(256), provider_limit(seconds), HINTS[hint], latency, calls=5000
    )
    assert rate >= 0.9 * QUOTA and refused < 0.05 and not lost


def test_declared_quota_is_never_exceeded():
    rate, refused, _ = simulate(
        RateLimiter(256, requests_per_minute=60 * QUOTA), bucket(1), HINTS["exact"], 2
    )
    assert rate >= 0.9 * QUOTA and not refused


@pytest.mark.parametrize("hint", ["none", "whole seconds"])
@pytest.mark.parametrize(("places", "latency"), [(32, 0.05), (32, 2), (4, 2), (100, 0.5)])
def test_provider_that_takes_so_many_at_once(places, latency, hint):
    def provider_limit(_, in_flight):
        return in_flight >= places

    rate, refused, lost = simulate(RateLimiter(256), provider_limit, HINTS[hint], latency, calls=5000)
    assert rate >= 0.9 * places / latency and refused < 0.1 and not lost


@pytest.mark.parametrize("later", [16, 30, 64])
def test_a_limit_on_concurrency_that_changes_is_found_again(later):
    def provider_limit(now, in_flight):
        return in_flight >= (32 if now < 20 else later)

    rate, refused, lost = simulate(RateLimiter(256), provider_limit, HINTS["none"], 2, calls=5000)
    assert rate >= 0.9 * 5000 / (20 + (5000 - 20 * 16) / (later / 2)) and refused < 0.1 and not lost


def test_refusals_that_ignore_our_rate_do_not_slow_us_to_a_halt():
    rng = random.Random(0)
    rate, _, lost = simulate(RateLimiter(256), lambda *_: 0.1 * (rng.random() < 0.1), HINTS["exact"], 2)
    assert rate > 50 and not lost


def test_rate_recovers_when_the_limit_is_lifted():
    limiter = RateLimiter(256)
    simulate(limiter, bucket(1), HINTS["exact"], 0.1, calls=1000)
    assert limiter.adaptive_rate.rate < 1.5 * QUOTA
    simulate(limiter, lambda *_: 0, None, 0.1, calls=1000)
    assert limiter.adaptive_rate.rate > 10 * QUOTA


def test_tokens_count_against_their_quota():
    limiter = RateLimiter(100, requests_per_minute=600, tokens_per_minute=60_000)
    limiter.enter(now=0, tokens=10)
    for tokens, gap in [(10, 0.1), (5000, 5)]:
        now = limiter.next_call_at()
        limiter.enter(now, tokens)
        assert limiter.next_call_at() - now == pytest.approx(gap, rel=0.03)


def test_an_open_circuit_admits_only_half_open_calls_until_one_is_answered():
    limiter = RateLimiter(8)
    limiter.enter(10, 0)
    for _ in range(FAULTS_TO_OPEN_CIRCUIT):
        assert limiter.next_call_at() <= 10
        limiter.faulted()
    assert limiter.next_call_at() == 10 + HALF_OPEN_SECONDS
    limiter.answered()
    assert limiter.next_call_at() <= 10
