"""Defines the judge's Prometheus metrics."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 900)


class Metrics:
    """Holds the judge's counters and gauges. docs/judge.md lists them for users."""

    def __init__(self, registry: CollectorRegistry) -> None:
        counter = partial(Counter, namespace="judgeloop_judge", registry=registry)
        gauge = partial(Gauge, namespace="judgeloop_judge", registry=registry)
        self.latency = Histogram(
            "judgeloop_judge_latency_seconds",
            "Time to a verdict, queue and retries included",
            ["task"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.verdicts = counter("verdicts", "Verdicts given", ["task", "status"])
        self.samples = gauge("samples_held", "Samples that await their verdict")
        self.reused = counter("reused", "Calls saved by the cache or by merging", ["task", "source"])
        self.tokens = counter("tokens", "Tokens used, whose kinds overlap", ["task", "kind"])
        self.cost = counter("cost", "Money spent, at the recipe's prices", ["task"])
        self.savings = gauge("savings", "Money that flex and the prompt cache saved", ["task", "source"])
        self.calls = counter("calls", "Attempts sent to a model, by how they ended", ["endpoint", "result"])
        self.hedges = counter("hedges", "Second copies of slow calls", ["backend"])
        self.queue_depth = gauge("queue_depth", "Calls that wait for their turn", ["backend"])
        self.in_flight = gauge("in_flight", "Calls that a model is working on", ["endpoint"])
        self.concurrency = gauge("concurrency_limit", "The cap on calls in flight, as adapted", ["endpoint"])
        self.rate = gauge("rate_limit_per_second", "The cap on calls a second, as adapted", ["endpoint"])
        self.circuit_open = gauge(
            "circuit_open", "1 while an endpoint gets only half-open calls", ["endpoint"]
        )
