"""A model's answers to a file of prompts, or its episodes, made by the collector that training uses."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from judgeloop_common.errors import InputError, cause_of
from judgeloop_common.recipe import Recipe
from judgeloop_store.data import Dataset, load_sources
from judgeloop_store.images import ContextImage, store_image_files
from judgeloop_store.records import VALIDATION_EPOCH, Group, Sample, Usage, Verdict
from judgeloop_store.results import (
    Line,
    ResultFile,
    SampleId,
    appending,
    content_digest,
    image_folder,
    lacks_episode,
    read_lines,
    sample_id,
)
from judgeloop_store.run.codecs import encode_outcome
from judgeloop_store.run.saved import read_adapter
from judgeloop_store.tokenizer import PolicyTokenizer
from judgeloop_trainer.api import (
    Collector,
    Generation,
    GroupFactory,
    Sampler,
    SamplingParams,
    StandIns,
    environment_hashes,
    episode_runners,
    make_environment,
    running,
)

_FROZEN_AFTER_SECONDS = 30


class Outputs:
    """An outputs file as the collector's log. It has a line for each sample, and no verdicts."""

    def __init__(self, file: ResultFile, rows: Dataset, seed: int) -> None:
        self.path = file.path
        self.done: set[SampleId] = set()
        self.failures: dict[SampleId, str] = {}
        """Why each episode that could not be played failed. The next `infer` plays those again."""
        self._file = file
        self._rows = rows
        self._seed = seed
        for line in read_lines(file.path, "outputs"):
            self._note(line)

    def store_images(self, images: Sequence[ContextImage]) -> None:
        folder = image_folder(self.path)
        try:
            store_image_files(images, folder)
        except OSError as error:
            raise InputError(
                f"Cannot write to {folder}: {cause_of(error)}. The same command resumes."
            ) from None

    def add_sample(self, group: Group, sample: Sample) -> Sample:
        self.store_images(group.images)
        line = self._line(group, sample)
        self._file.append(line)
        self._note(line)
        group.samples[sample.index] = sample
        return sample

    def add_verdicts(self, group: Group, verdicts: dict[int, Verdict]) -> None:
        raise AssertionError("infer scores nothing")

    def add_usage(self, usage: Usage) -> None:
        raise AssertionError("infer scores nothing")

    def _note(self, line: Line) -> None:
        if lacks_episode(line):
            self.failures[sample_id(line)] = f"{line['origin']}: {line['episode']['reason']}"
        else:
            self.failures.pop(sample_id(line), None)
            self.done.add(sample_id(line))

    def _line(self, group: Group, sample: Sample) -> Line:
        question: Line = {
            "task": self._rows[group.row].task,
            "prompt": group.prompt,
            "reference": group.reference,
            "extra": group.extra,
        }
        if group.images:
            question["images"] = [image.name for image in group.images]
        # Equal rows are different scenarios in an environment, which gets a seed from each one's place.
        identity = [question, group.row, self._seed] if sample.outcome else question
        line = {
            "row": group.row,
            "sample": sample.index,
            "key": content_digest(identity),
            "response": sample.text,
            "tokens": len(sample.tokens),
            "truncated": sample.truncated,
            "origin": group.origin,
            **question,
            "original": group.original,
            "token_ids": sample.tokens.tolist(),
        }
        if (row := self._rows[group.row]).stored_messages:
            line["messages"] = row.messages
        if sample.outcome:
            images = [image.name for image in sample.images]
            line["episode"] = {"environment": group.task, **encode_outcome(sample.outcome), "images": images}
        return line


class Inference:
    """Runs the recipe's model over its validation rows."""

    def __init__(self, recipe: Recipe, samples: int, temperature: float) -> None:
        if not recipe.data.val:
            raise InputError("The recipe has no data.val. Name the prompts with --data FILE.")
        self._recipe = recipe
        self._params = SamplingParams(
            samples,
            temperature,
            recipe.rollout.top_p,
            recipe.rollout.max_new_tokens,
            recipe.train.seed,
            stop=tuple(recipe.rollout.stop),
        )
        self._adapter = read_adapter(recipe.model.adapter) if recipe.model.adapter else None
        self._tokenizer = PolicyTokenizer(recipe.model)
        self.rows = load_sources(recipe.data.val, recipe.data, self._tokenizer, recipe)
        self.total = len(self.rows) * samples
        played = sorted(set(filter(None, map(recipe.environment_for, self.rows.tasks))))
        self._environments = {name: make_environment(recipe.environments[name]) for name in played}
        longest = self.rows[int(self.rows.prompt_lengths.argmax())]
        if len(longest.prompt_ids) >= self._tokenizer.context_length:
            raise InputError(
                f"{longest.origin} has {len(longest.prompt_ids):,} tokens, which fill "
                f"the model's context. Set data.max_prompt_tokens below {self._tokenizer.context_length}."
            )

    @contextmanager
    def writing(self, path: Path) -> Iterator[Outputs]:
        """Begin the outputs file, or go on with one that was begun with the same settings."""
        with appending(path, "outputs", self._settings()) as file:
            yield Outputs(file, self.rows, self._params.seed)

    async def generate(self, address: str, outputs: Outputs) -> None:
        """Add the missing samples, from a rollout service at `address` that has the recipe's model."""
        recipe, groups = self._recipe, GroupFactory(self._recipe)
        sampler = Sampler([address], recipe.train.outage_seconds, _FROZEN_AFTER_SECONDS)
        stand_ins = StandIns([self.rows], groups)
        collector = Collector(
            generation=Generation(self._tokenizer, sampler),
            episode_runners=episode_runners(recipe, self._environments, self._tokenizer, stand_ins),
        )
        async with aclosing(sampler), running(self._environments):
            await sampler.connect()
            await collector.complete_all(
                self._unfinished_groups(groups, outputs),
                outputs,
                self._params,
                # Twice what the engine holds, so that a row is waiting whenever one ends.
                at_once=2 * max(1, recipe.rollout.batch_size // self._params.samples),
                progress=lambda: f"{len(outputs.done):,} of {self.total:,} answers",
            )

    def _unfinished_groups(self, groups: GroupFactory, outputs: Outputs) -> Iterator[Group]:
        no_tokens, no_logprobs = np.empty(0, np.int32), np.empty(0, np.float32)
        for row in self.rows:
            done = [index for index in range(self._params.samples) if (row.index, index) in outputs.done]
            if len(done) < self._params.samples:
                group = groups.new_group(row, id=row.index, slot=row.index, epoch=VALIDATION_EPOCH)
                # Empty samples hold the places of those in the file, so that they are not sampled again.
                group.samples = {index: Sample(index, 0, no_tokens, no_logprobs, False, "") for index in done}
                yield group

    def _settings(self) -> dict[str, Any]:
        """Return the file's header. A path can come to hold other weights, so more than the path is kept."""
        name, params = self._recipe.model.name, self._params
        files = sorted(Path(name).glob("*.safetensors")) if Path(name).is_absolute() else []
        stamps = [(file.name, file.stat().st_size, int(file.stat().st_mtime)) for file in files]
        adapter = [self._adapter.config_json, self._adapter.hash_weights()] if self._adapter else []
        return {
            "model": name,
            "adapter": str(self._adapter.folder) if self._adapter else None,
            "quantization": self._recipe.model.quantization,
            "weights": content_digest([stamps, adapter]),
            "data": self.rows.digest[:16],
            "rows": len(self.rows),
            "samples": params.samples,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "max_new_tokens": params.max_new_tokens,
            "stop": list(params.stop),
            "seed": params.seed,
            "environments": self._environment_settings(),
        }

    def _environment_settings(self) -> dict[str, Any]:
        """Describe each environment as far as `eval` needs it, which starts none."""
        hashes = environment_hashes(self._recipe, self._environments)
        return {
            name: {
                "hash": hashes[f"environment.{name}"].current,
                "reward_weight": self._recipe.environments[name].reward_weight,
                "judge_weight": self._recipe.environments[name].judge_weight,
            }
            for name in self._environments
        }
