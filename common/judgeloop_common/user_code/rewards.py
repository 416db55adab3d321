"""How a reward function is called: as judgeloop's own, or as TRL or verl would. Its parameters' names tell.

This needs only the standard library, so a grader's worker process can use it.
"""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

from judgeloop_common.errors import InputError

Convention = Literal["judgeloop", "trl", "verl", "verl_batch"]

_TELLING_NAMES: dict[Convention, set[str]] = {
    "judgeloop": {"response"},
    "trl": {"completions", "completion_ids", "prompts"},
    "verl": {"solution_str"},
    "verl_batch": {"solution_strs"},
}
_ARGUMENTS: dict[Convention, str] = {
    "judgeloop": "prompt response reference extra tokens truncated images response_images",
    "verl": "data_source solution_str ground_truth extra_info",
    "verl_batch": "data_sources solution_strs ground_truths extra_infos",
}
"""A function for TRL also gets the row's columns, so only a row can show that it asks for too much."""
_EXAMPLES = (
    "Write it as f(response, reference), as TRL's f(completions, **kwargs), "
    "or as verl's f(data_source, solution_str, ground_truth, extra_info)."
)


@dataclass(frozen=True)
class RewardSignature:
    """A reward function's name and parameters, in a form that JSON can hold."""

    name: str
    parameters: list[str]
    """Those that can be given by keyword."""
    required: list[str]
    """Those without a default, including any that cannot be given by keyword."""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "RewardSignature":
        named = getattr(function, "func", function)  # a functools.partial has no name
        parameters = [
            each
            for each in inspect.signature(function).parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        return cls(
            name=getattr(named, "__name__", type(named).__name__),
            parameters=[each.name for each in parameters if each.kind is not each.POSITIONAL_ONLY],
            required=[each.name for each in parameters if each.default is each.empty],
        )

    @property
    def convention(self) -> Convention:
        found = (convention for convention, names in _TELLING_NAMES.items() if names & {*self.parameters})
        return next(found, "judgeloop")

    @property
    def takes_batches(self) -> bool:
        return self.convention in ("trl", "verl_batch")

    def require_callable(self, options: Collection[str] = ()) -> None:
        """Raise if the function needs an argument that it would never get. `options` are the recipe's own."""
        for name in self.required:
            if name not in self.parameters:
                raise InputError(f"`{self.name}` must take `{name}` by keyword. {_EXAMPLES}")
            given = _ARGUMENTS.get(self.convention, name).split()
            if name not in (*given, *options):
                raise InputError(
                    f"`{self.name}` needs the argument `{name}`, but would get only {', '.join(given)}. "
                    f"{_EXAMPLES}"
                )
