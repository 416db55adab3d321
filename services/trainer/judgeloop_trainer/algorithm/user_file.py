"""A user's algorithm: a Python file whose functions replace parts of a preset. See docs/own-algorithm.md.

What those functions return is checked, so that a wrong shape or a NaN ends the run before it is learnt from.
"""

import inspect
import math
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from judgeloop_common.errors import InputError
from judgeloop_common.user_code.imports import code_hash
from judgeloop_common.user_code.loading import load_from_file
from judgeloop_trainer.algorithm.base import Algorithm, LossInputs, Needs
from judgeloop_trainer.algorithm.policy_gradient import PolicyGradient, make_algorithm

if TYPE_CHECKING:
    from torch import Tensor

    from judgeloop_common.recipe import Recipe
    from judgeloop_store.records import Group, Sample

FUNCTIONS = ("advantages", "loss", "metrics", "keep", "skip")
METRIC_PREFIX = "algorithm/"

_LOSS_NEEDS = {
    "old_logprobs": True,
    "entropy_gradient": True,
    "zero_advantage_samples": True,
    "reference_logprobs": False,
}
"""What a file's `NEEDS` can set. Those whose lack would silently change a loss are on unless it says not."""


class UserCodeError(InputError):
    """A function of the user's has raised."""


def recipe_algorithm(recipe: "Recipe") -> Algorithm:
    """Build a recipe's algorithm: its preset, with the functions of its `algorithm.file` if it has one."""
    preset = make_algorithm(recipe.algorithm, recipe.rollout.max_new_tokens)
    if not (file := recipe.algorithm.file):
        return preset
    algorithm = UserAlgorithm(preset, file, code_hash(file, "algorithm"), recipe.algorithm.uses_judge)
    for name in ("keep", "skip"):
        if algorithm.defines(name) and not recipe.algorithm.uses_judge:
            raise InputError(f"{file}: `{name}` acts on rewards, and this algorithm has none.")
    if algorithm.defines("advantages") and not recipe.algorithm.reward_coef:
        raise InputError(f"{file}: algorithm.reward_coef is 0, so `advantages` would count for nothing.")
    return algorithm


@dataclass(frozen=True)
class UserAlgorithm(Algorithm):
    """It holds no function of the file, so that each rank gets it by pickle and loads the file for itself."""

    preset: PolicyGradient
    file: Path
    hash: str
    has_rewards: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "updates_per_step", self.preset.updates_per_step)

    def defines(self, name: str) -> bool:
        return name in _load(self.file, self.hash)

    @property
    def needs(self) -> Needs:
        namespace, needs = _load(self.file, self.hash), self.preset.needs
        if self.defines("loss"):
            wanted = _LOSS_NEEDS | namespace.get("NEEDS", {})
            needs = replace(needs, **{name: True for name, is_wanted in wanted.items() if is_wanted})  # type: ignore[arg-type]
        whole_step = (
            "step" in self._parameters("advantages") if self.defines("advantages") else needs.whole_step
        )
        return replace(needs, whole_step=whole_step, row_history=self.defines("skip"))

    def skips(self, history: Sequence[Sequence[float]]) -> bool:
        return bool(self._call("skip", history))

    def keeps(self, group: "Group") -> bool:
        if self.defines("keep") and self._usable(group) and not self._call_on("keep", group):
            return False
        return self.preset.keeps(group)

    def advantages(self, groups: Sequence["Group"]) -> list[list[float | None]]:
        if not self.defines("advantages"):
            return self.preset.advantages(groups)
        own = [self._group_advantages(group, groups) for group in groups]
        return self.preset.weighted([group.in_order() for group in groups], own)

    def step_metrics(self, groups: Sequence["Group"]) -> dict[str, float | None]:
        values = defaultdict(list)
        for group in filter(self._usable, groups if self.defines("metrics") else ()):
            returned = self._call_on("metrics", group, groups)
            if not isinstance(returned, Mapping):
                raise self._wrong("metrics", f"a dict of numbers, not {returned!r:.60}")
            for name, value in returned.items():
                values[f"{METRIC_PREFIX}{name}"].append(self._number("metrics", value, group))
        known = {name: [v for v in own if math.isfinite(v)] for name, own in values.items()}
        return {name: fmean(own) if own else None for name, own in known.items()}

    def token_weight(self, length: int) -> float:
        return self.preset.token_weight(length)

    def denominator(self, lengths: Sequence[int]) -> float:
        return self.preset.denominator(lengths)

    def loss(self, inputs: LossInputs) -> "tuple[Tensor, dict[str, Tensor]]":
        return (
            self.preset.loss_around(self._own_loss, inputs)
            if self.defines("loss")
            else self.preset.loss(inputs)
        )

    def _own_loss(self, inputs: LossInputs) -> "tuple[Tensor, dict[str, Tensor]]":
        returned, tokens = self._call("loss", inputs), inputs.logprobs
        losses, measures = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
        if not isinstance(measures, Mapping):
            raise self._wrong("loss", "the tokens' losses, alone or with a dict of metrics")
        if getattr(losses, "shape", None) != tokens.shape:
            raise self._wrong(
                "loss", f"a tensor with a loss for each token, {list(tokens.shape)}, not {_shape(losses)}"
            )
        if tokens.requires_grad and not losses.requires_grad:
            raise self._wrong("loss", "losses that have a gradient, through `inputs.logprobs`")
        if not losses.isfinite().all() and tokens.isfinite().all():
            count = int((~losses.isfinite()).sum())
            raise self._wrong("loss", f"finite losses, and {count} of {len(losses)} are NaN or infinite")
        per_token = {}
        for name, value in measures.items():
            if not isinstance(value, int | float) and getattr(value, "shape", None) not in ((), tokens.shape):
                raise self._wrong(
                    "loss", f"its metric `{name}` for each token or as one number, not {_shape(value)}"
                )
            per_token[f"{METRIC_PREFIX}{name}"] = tokens.new_zeros(tokens.shape) + value
        return losses, per_token

    def _group_advantages(self, group: "Group", step: Sequence["Group"]) -> list[float | None]:
        """A sample without a reward is never shown to the user's function, and stays out of the loss."""
        samples = self._usable(group)
        returned = self._call_on("advantages", group, step) if samples else []
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            raise self._wrong(
                "advantages", f"a number for each of {len(samples)} samples, not {_shape(returned)}"
            )
        numbers = [value if value is None else self._number("advantages", value, group) for value in values]
        if not all(number is None or math.isfinite(number) for number in numbers):
            rewards = [sample.reward for sample in samples]
            raise self._wrong(
                "advantages", f"finite numbers, not {numbers} for the rewards {rewards} ({group.origin})"
            )
        by_index = {sample.index: number for sample, number in zip(samples, numbers, strict=True)}
        return [by_index.get(sample.index) for sample in group.in_order()]

    def _usable(self, group: "Group") -> list["Sample"]:
        samples = [sample for sample in group.in_order() if not sample.lacks_episode]
        return [sample for sample in samples if sample.reward is not None or not self.has_rewards]

    def _number(self, name: str, value: Any, group: "Group") -> float:
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise self._wrong(name, f"single numbers, not {value!r:.60} ({group.origin})") from None

    def _parameters(self, name: str) -> list[str]:
        """Return the names of a function's parameters after its first."""
        return list(inspect.signature(_load(self.file, self.hash)[name]).parameters)[1:]

    def _call_on(self, name: str, group: "Group", step: Sequence["Group"] = ()) -> Any:
        """Call a function on a group's samples. It gets `group` and `step` too if it has such parameters."""
        wanted = self._parameters(name)
        options: dict[str, Any] = {"group": group} if "group" in wanted else {}
        if "step" in wanted and step:
            options["step"] = list(filter(None, map(self._usable, step)))
        return self._call(name, self._usable(group), **options)

    def _call(self, name: str, argument: Any, **options: Any) -> Any:
        try:
            return _load(self.file, self.hash)[name](argument, **options)
        except Exception as error:  # a user's code can raise anything
            raise UserCodeError(f"{_place(self.file, error)}: `{name}` raised {error!r:.300}") from None

    def _wrong(self, name: str, expected: str) -> InputError:
        return InputError(f"{self.file}: `{name}` must return {expected}.")


@cache
def _load(file: Path, expected_hash: str) -> dict[str, Any]:
    """Run the file once in this process, and return its functions and any `NEEDS`."""
    if code_hash(file, "algorithm") != expected_hash:
        raise InputError(f"{file} was edited while the run was starting, or differs between its nodes.")
    try:
        namespace = load_from_file(file, "__dict__")
    except Exception as error:  # a user's code can raise anything
        raise InputError(f"Cannot load the algorithm in {_place(file, error)}: {error!r:.300}") from None
    found = {name: namespace[name] for name in FUNCTIONS if callable(namespace.get(name))}
    if not found:
        raise InputError(f"{file} defines none of an algorithm's functions: {', '.join(FUNCTIONS)}.")
    needs = namespace.get("NEEDS", {})
    if not (isinstance(needs, dict) and needs.keys() <= _LOSS_NEEDS.keys()):
        raise InputError(f"{file}: `NEEDS` must be a dict with keys among {', '.join(_LOSS_NEEDS)}.")
    for name, function in found.items():
        _require_signature(file, name, function)
    return found | {"NEEDS": needs}


def _require_signature(file: Path, name: str, function: Any) -> None:
    first = {"loss": "inputs", "skip": "history"}.get(name, "samples")
    optional = {"advantages": ["group", "step"], "metrics": ["group", "step"], "keep": ["group"]}.get(
        name, []
    )
    signature = inspect.signature(function)
    try:
        signature.bind(None, **{each: None for each in list(signature.parameters)[1:] if each in optional})
    except TypeError:
        more = f", and may also take {' and '.join(f'`{each}`' for each in optional)}" if optional else ""
        raise InputError(f"{file}: `{name}{signature}` must be `{name}({first})`{more}.") from None


def _place(file: Path, error: Exception) -> str:
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
    ]
    return f"{file}, line {lines[-1]}" if lines else str(file)


def _shape(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"the shape {list(value.shape)}"
    return f"{len(value)} values" if isinstance(value, list | tuple) else f"{value!r:.60}"
