"""Gets the verdicts for a group's samples, and joins the judge's score with the environment's reward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from judgeloop_client.score_requests import score_request
from judgeloop_client.scorer import RequestRefused, Scorer
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.recipe import Recipe
from judgeloop_common.routing import resolve_task
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_store.images import read_image_files
from judgeloop_store.records import (
    VALIDATION_EPOCH,
    Group,
    GroupLog,
    Outcome,
    Sample,
    Verdict,
    usage_from_proto,
)
from judgeloop_trainer.collect.stage_timer import StageTimer
from judgeloop_trainer.collect.stand_ins import StandIns


@dataclass(frozen=True)
class RewardWeights:
    """How much an environment's own reward and the judge's score count in an episode's reward."""

    environment: float
    judge: float


def reward_weights(recipe: Recipe) -> dict[str, RewardWeights]:
    """Return the weights of each of the recipe's environments, by its name."""
    return {
        name: RewardWeights(environment=config.reward_weight, judge=config.judge_weight)
        for name, config in recipe.environments.items()
    }


class Scoring:
    """The collector's second stage. `weights` has an entry for each environment, by its name.

    A row that the judge calls invalid, such as one without its reference, fails and is set aside. A command
    that has had no `check` before it `stops_on_refusal` instead, since its recipe is likely to be wrong.
    """

    def __init__(
        self,
        scorer: Scorer,
        weights: Mapping[str, RewardWeights],
        stand_ins: StandIns | None = None,
        *,
        stops_on_refusal: bool = False,
    ) -> None:
        self.scorer = scorer
        self._weights = weights
        self._stand_ins = stand_ins
        self._stops_on_refusal = stops_on_refusal

    def judge_task(self, group: Group) -> pb.TaskInfo | None:
        """Return the task that grades this group, if any. That of the environment `desk_v2` may be `desk`."""
        if group.has_environment and not self._weights[group.task].judge:
            return None
        return self.scorer.tasks[resolve_task(group.task, self.scorer.tasks)]

    def is_judged_as_group(self, group: Group) -> bool:
        """Tell whether its samples are graded against each other, by the whole grader or a part of it."""
        task = self.judge_task(group)
        return task is not None and task.needs_group

    def waits_for_group(self, group: Group) -> bool:
        """Tell whether its samples go to the judge together, and not each as it ends."""
        task = self.judge_task(group)
        return task is not None and (task.needs_group or task.takes_batches)

    async def score(self, group: Group, samples: Sequence[Sample], log: GroupLog, timer: StageTimer) -> None:
        """Give each of these samples its verdict, in one request to the judge and one record in the log."""
        task = self.judge_task(group)
        to_judge = [sample for sample in samples if not sample.lacks_episode]
        verdicts: dict[int, Verdict] = {}
        if task and to_judge:
            timer.move([sample.index for sample in to_judge], "judge")
            verdicts = await self._judge(task, group, to_judge, log, timer.slack_seconds())
        cost = sum(verdict.usage.get("cost", 0) for verdict in verdicts.values())
        for sample in samples:
            if sample.outcome:
                judged = verdicts.get(sample.index)
                verdicts[sample.index] = combined(sample.outcome, judged, self._weights[group.task])
        log.add_verdicts(group, verdicts)
        self._spend(cost)

    def remember(self, group: Group) -> None:
        """Show the scorer a request that succeeded before this start, if the group has one."""
        scored = [s for s in group.in_order() if s.verdict and s.verdict.status == "scored"]
        if scored and (task := self.judge_task(group)):
            asked_model = [sample for sample in scored if sample.verdict and sample.verdict.usage]
            samples = scored if task.needs_group else (asked_model or scored)[:1]
            self.scorer.remember(group_request(task.name, group, samples), asked_model=bool(asked_model))

    async def _judge(
        self, task: pb.TaskInfo, group: Group, samples: Sequence[Sample], log: GroupLog, slack: float | None
    ) -> dict[int, Verdict]:
        def charge(usage: pb.Usage) -> None:
            if usage.calls:
                log.add_usage(usage_from_proto(usage))
                self._spend(usage.cost)

        indices = [sample.index for sample in samples]
        stand_in = None
        if self._stand_ins:
            stand_in = partial(_stand_in_request, self._stand_ins, task.name, group, samples)
        self.scorer.budget.require_room()
        request = group_request(task.name, group, samples)
        if slack is not None:
            request.slack_seconds = slack
        try:
            replies = await self.scorer.score(request, charge, stand_in)
        except (InputError, UnavailableError) as error:
            if isinstance(error, RequestRefused) and not self._stops_on_refusal:
                return dict.fromkeys(indices, Verdict("failed", None, reason=str(error)))
            raise type(error)(f"{error} (while scoring {group.origin})") from None
        verdicts = [Verdict.from_proto(reply, mask_rejected=task.mask_rejected) for reply in replies]
        return dict(zip(indices, verdicts, strict=True))

    def _spend(self, cost: float) -> None:
        """Count a cost that has just been logged, and raise if it reaches the spending cap."""
        self.scorer.budget.spent += cost
        self.scorer.budget.require_room()


def group_request(task: str, group: Group, samples: Sequence[Sample]) -> pb.ScoreRequest:
    """Ask `task` to grade these samples of the group."""
    responses = [
        pb.Response(
            id=group.sample_id(sample.index),
            text=sample.text,
            tokens=len(sample.tokens),
            token_ids=sample.tokens[sample.tokens >= 0].tolist(),  # `eval` has -1 for those it does not know
            policy_version=sample.version,
            truncated=sample.truncated,
            images=read_image_files(sample.judged_images),
        )
        for sample in samples
    ]
    return score_request(
        task,
        prompt=group.prompt,
        responses=responses,
        reference=group.reference,
        extra=group.extra,
        original=group.original,
        images=read_image_files(group.images),
        dropout_seed=None if group.epoch == VALIDATION_EPOCH else group.id,
    )


def combined(outcome: Outcome, judged: Verdict | None, weights: RewardWeights) -> Verdict:
    """Join the environment's reward and the judge's verdict. If either has failed, there is no score."""
    if outcome.ending == "failed":
        return Verdict("failed", None, reason=outcome.reason)
    verdict = judged or Verdict("scored", 0)
    if verdict.score is None:
        return verdict
    parts = {"environment": outcome.reward} | ({"judge": verdict.score} if judged else {})
    score = weights.environment * outcome.reward + weights.judge * verdict.score
    return replace(verdict, score=score, components=outcome.components | verdict.components | parts)


async def _stand_in_request(
    stand_ins: StandIns, task: str, group: Group, samples: Sequence[Sample]
) -> pb.ScoreRequest | None:
    """Present the same samples as answers to another row, if the task has one."""
    other = await stand_ins.next_for(group)
    if other is None:
        return None
    request = group_request(task, other, samples)
    for response in request.responses:
        response.id = "stand-in"
    return request
