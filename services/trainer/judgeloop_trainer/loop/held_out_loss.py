"""Has the learner take its loss and measures on held-out samples, without learning from them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from judgeloop_common.recipe.train import TrainConfig
from judgeloop_store.records import Group
from judgeloop_store.run.folder import Metrics
from judgeloop_trainer.algorithm.batch import Completion, Round
from judgeloop_trainer.algorithm.batching import RoundPacker, prompt_group
from judgeloop_trainer.learner.hosting.remote import RemoteLearner

_Bucket = tuple[str, str]
"""A task and a source. A round holds the samples of one, since the learner returns only its sums."""


@dataclass(frozen=True)
class HeldOutLoss:
    learner: RemoteLearner
    config: TrainConfig
    measures: tuple[str, ...]
    """The learner's measures that are reported, each as its mean over the tokens."""

    async def measure(self, groups: Iterable[Group], source_of: Callable[[int], str]) -> Metrics:
        """Return the means over all samples, and over those of each task and source if there are several."""
        packers: defaultdict[_Bucket, RoundPacker] = defaultdict(
            lambda: RoundPacker(self.config.micro_batch_tokens, self.config.ranks)
        )
        sums: defaultdict[_Bucket, Counter[str]] = defaultdict(Counter)

        async def evaluate(bucket: _Bucket, rounds: list[Round]) -> None:
            for round in rounds:
                for of_rank in await self.learner.evaluate(round):
                    sums[bucket].update(of_rank)

        for group in groups:
            bucket = (group.task, source_of(group.row))
            samples = [sample for sample in group.in_order() if not sample.lacks_episode]
            completions = [Completion(s.tokens, s.logprobs, advantage=1, turns=s.turns) for s in samples]
            sums[bucket]["samples"] += len(samples)
            await evaluate(bucket, packers[bucket].add(prompt_group(group, completions)))
        for bucket, packer in packers.items():
            await evaluate(bucket, packer.flush())

        metrics = self._means(sums.values())
        for place, key in enumerate(("tasks", "sources")):
            if len(names := sorted({bucket[place] for bucket in sums})) > 1:
                metrics[key] = {
                    name: self._means(own for bucket, own in sums.items() if bucket[place] == name)
                    for name in names
                }
        return metrics

    def _means(self, parts: Iterable[Counter[str]]) -> Metrics:
        total: Counter[str] = Counter()
        for part in parts:
            total.update(part)  # `+` would drop negative sums
        means = {
            name: total[name] / total["tokens"] if total["tokens"] else math.nan for name in self.measures
        }
        finite = {name: mean if math.isfinite(mean) else None for name, mean in means.items()}
        return {"samples": total["samples"], **finite}
