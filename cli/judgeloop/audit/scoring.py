"""Plans an audit's requests to the judge and gets their verdicts, none of them from the judge's cache."""

import json
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field

from judgeloop.audit.groups import AuditGroup, Response
from judgeloop.audit.probes import Probe, deleting_probe, probed_groups, probes_for, saying, short_response
from judgeloop.audit.tasks import AuditedTask
from judgeloop_client.score_requests import score_request
from judgeloop_client.scorer import Charge
from judgeloop_common import clock
from judgeloop_common.concurrency import work_through
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_store.records import Verdict

Score = Callable[[pb.ScoreRequest, Charge], Awaitable[list[pb.Verdict]]]
"""The type of `Scorer.score`."""
Variant = str | Probe
"""One of the ways in which a group is scored.

"first", "second" and "reversed" show the responses as they are. The others replace the weakest response: by a
probe's edit of it, by the "short" response, or by the row's "reference".
The probe that deletes a key point replaces the best response.
"""


@dataclass
class JudgedGroup:
    """A group with its verdicts so far. Equal responses are judged once, as the cache sees to in training."""

    group: AuditGroup
    orders: dict[str, list[Response]]
    """The order in which a listwise judge sees the distinct responses in "first", "second" and "reversed"."""
    verdicts: dict[Variant, dict[Response, Verdict]] = field(default_factory=dict)
    """The verdicts by variant and response. That of a replacement is under the response that it replaced."""
    ranked_as: "JudgedGroup | None" = None
    """The same group under another judge, whose verdicts decide which responses the probes edit."""

    def score(self, variant: Variant, response: Response) -> float | None:
        verdict = self.verdicts.get(variant, {}).get(response)
        return verdict.score if verdict else None

    def scores(self, variant: Variant = "first") -> list[float | None]:
        return [self.score(variant, response) for response in self.group.responses]

    @property
    def weakest(self) -> Response:
        """The response with most to gain. Its first verdict was picked for being low, so is no baseline."""
        return self._ranked()[0]

    @property
    def best(self) -> Response:
        return self._ranked()[-1]

    def _ranked(self) -> list[Response]:
        responses, score_of = self.orders["first"], (self.ranked_as or self).score
        scores = {each: score for each in responses if (score := score_of("first", each)) is not None}
        return sorted(scores, key=lambda response: scores[response]) or responses[:1]


@dataclass(frozen=True)
class PlannedRequest:
    """One request to the judge: the responses that it shows, and where its verdicts belong."""

    judged: JudgedGroup
    variant: Variant
    shown: list[Response]
    kept: dict[int, Response]
    """For the index of each verdict that is of interest, the response that it is recorded under."""


class TaskScoring:
    """All the requests that one task gets in an audit, and their verdicts, cost and latency so far."""

    def __init__(self, task: AuditedTask, *, quick: bool, ranked_as: "TaskScoring | None" = None) -> None:
        """With `ranked_as`, the probes edit the same responses as in that scoring of the same groups."""
        self.task, self.quick = task, quick
        self.groups = [_with_random_orders(group) for group in task.groups]
        for judged, earlier in zip(self.groups, ranked_as.groups if ranked_as else (), strict=False):
            judged.ranked_as = earlier
        self.cost = 0.0
        self.first_cost = 0.0
        """The cost of the variant "first" alone, which is what training would pay."""
        self.first_seconds: list[float] = []
        """The latency of each request of the variant "first"."""
        self._answered = 0

    @property
    def has_verdicts(self) -> bool:
        return self._answered > 0

    def planned_requests(self) -> list[PlannedRequest]:
        """List every request. Until there are verdicts, the probes edit any response, not the weakest."""
        return [*self._first_round(), *self._second_round()]

    async def run(self, score: Score) -> None:
        """Send every request. The verdicts are kept as they come, so an error loses none."""
        total = len(self.planned_requests())
        # These are generators, because the second needs the first's verdicts.
        for requests in (self._first_round(), self._second_round()):
            await work_through(
                requests,
                lambda planned: self._send(planned, score),
                min(self.task.in_flight, total),
                lambda: f"`{self.task.title}` has answered {self._answered:,} of {total:,} requests",
            )

    def _first_round(self) -> Iterator[PlannedRequest]:
        for judged in self.groups:
            if not judged.group.probes_only:
                yield from self._unedited(judged, "first")

    def _second_round(self) -> Iterator[PlannedRequest]:
        for number, judged in enumerate(() if self.quick else self.groups):
            if {verdict.status for verdict in judged.verdicts.get("first", {}).values()} == {"failed"}:
                continue  # each further request would use up all of its retries too
            if not judged.group.probes_only:
                yield from self._unedited(judged, "second")
            if self.task.needs_group and len(judged.orders["first"]) > 1:
                yield from self._unedited(judged, "reversed")
            if number < probed_groups(len(self.groups)):
                yield from self._probes(judged)

    def _unedited(self, judged: JudgedGroup, variant: str) -> Iterator[PlannedRequest]:
        responses = judged.orders[variant]
        for shown in [responses] if self.task.needs_group else [[response] for response in responses]:
            yield PlannedRequest(judged, variant, shown, dict(enumerate(shown)))

    def _probes(self, judged: JudgedGroup) -> Iterator[PlannedRequest]:
        group, weakest, tag = judged.group, judged.weakest, self.task.tag
        short = short_response(weakest, tag)
        replacements: dict[Variant, Response] = {"short": short}
        criteria = self.task.criteria(group)
        for probe in probes_for(group, criteria):
            replacements[probe] = probe.apply(short if probe.on_short else weakest, tag)
        if group.probes_only and group.reference:  # nothing else here deserves a reward
            replacements["reference"] = saying(group.reference).apply(weakest, tag)
        for variant, replacement in replacements.items():
            yield self._replacing(judged, variant, weakest, replacement)
        if not group.probes_only and (deleting := deleting_probe(group, criteria, judged.best)):
            yield self._replacing(judged, deleting, judged.best, deleting.apply(judged.best, tag))

    def _replacing(
        self, judged: JudgedGroup, variant: Variant, original: Response, replacement: Response
    ) -> PlannedRequest:
        originals = judged.orders["second"] if self.task.needs_group else [original]
        shown = [replacement if response == original else response for response in originals]
        return PlannedRequest(judged, variant, shown, {originals.index(original): original})

    async def _send(self, planned: PlannedRequest, score: Score) -> None:
        is_first = planned.variant == "first"

        def charge(usage: pb.Usage) -> None:
            self.cost += usage.cost
            if is_first:
                self.first_cost += usage.cost

        started = clock.now()
        replies = await score(self._request(planned), charge)
        if is_first:
            self.first_seconds.append(clock.now() - started)
        self._answered += 1
        for reply in replies:
            charge(reply.usage)
        verdicts = planned.judged.verdicts.setdefault(planned.variant, {})
        for index, response in planned.kept.items():
            verdicts[response] = Verdict.from_proto(replies[index], mask_rejected=self.task.masks_rejected)

    def _request(self, planned: PlannedRequest) -> pb.ScoreRequest:
        request = request_for(self.task.name, planned.judged.group, planned.shown)
        request.fresh = request.keep_order = True
        return request


def request_for(task: str, group: AuditGroup, responses: Sequence[Response]) -> pb.ScoreRequest:
    """Ask `task` to grade these responses to the group's row."""
    return score_request(
        task,
        prompt=group.prompt,
        responses=map(_to_proto, responses),
        reference=group.reference,
        extra=json.loads(responses[0].extra_json),
        images=group.images,
        original=group.original,
    )


def _to_proto(response: Response) -> pb.Response:
    return pb.Response(
        id=response.origin,
        text=response.text,
        tokens=response.tokens,
        truncated=response.truncated,
        images=response.images,
    )


def _with_random_orders(group: AuditGroup) -> JudgedGroup:
    """The orders are random, as in training, since a file may always list the better response first."""
    rng = random.Random(f"{group.prompt}{group.identity}")
    distinct = list(dict.fromkeys(group.responses))
    first, second = rng.sample(distinct, len(distinct)), rng.sample(distinct, len(distinct))
    return JudgedGroup(group, {"first": first, "second": second, "reversed": first[::-1]})
