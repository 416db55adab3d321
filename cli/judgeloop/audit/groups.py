"""What an audit is made on: prompts, each with some responses, and a random choice among them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations
from typing import Any


@dataclass(frozen=True)
class Response:
    """One response to a prompt. Two responses are equal if the judge cannot tell them apart."""

    text: str
    extra_json: str
    """The other fields of the response's row, as JSON. They never hold a label."""
    tokens: int | None = None
    truncated: bool = False
    origin: str = field(default="", compare=False)
    """Where the response was read, such as a file and row, for messages."""
    label: float | None = field(default=None, compare=False)
    """The score that a labelled file gives the response, on any scale."""
    recorded: float | None = field(default=None, compare=False)
    """The score that a past run gave the response."""
    images: tuple[bytes, ...] = field(default=(), repr=False)
    """The images in an episode's observations."""
    note: str = field(default="", compare=False)
    """What the person who labelled it has remarked."""


@dataclass
class AuditGroup:
    """A prompt with the responses to it that the judge is audited on."""

    task: str | None
    prompt: str
    reference: str | None
    responses: list[Response]
    stated_pairs: list[tuple[int, int]] = field(default_factory=list)
    """The indices of the better and the worse response, for each pair that a file ranks without scores."""
    probes_only: bool = False
    """Whether the row had no response, so that the group holds only a stand-in for the probes to edit."""
    step: int | None = None
    """The training step, if the group is from a run."""
    identity: str = ""
    """What sets this group apart from another with the same prompt and reference."""
    read_images: Callable[[], list[bytes]] = list
    """Reads the prompt's images. That is put off, since most of a file's groups are not chosen."""
    original: dict[str, Any] = field(default_factory=dict)
    """The row's cells that reading has taken or changed, for reward functions written for TRL or verl."""

    @cached_property
    def images(self) -> list[bytes]:
        return self.read_images()

    @property
    def preferences(self) -> list[tuple[int, int]]:
        """The indices of the better and the worse response, for each pair that the labels tell apart."""
        labelled = [(i, each.label) for i, each in enumerate(self.responses) if each.label is not None]
        return self.stated_pairs + [(i, j) for (i, a), (j, b) in permutations(labelled, 2) if a > b]

    def merge(self, other: "AuditGroup") -> None:
        """Add the responses and preferences of another group with the same prompt."""
        if other.probes_only:
            return
        if self.probes_only:
            self.responses, self.probes_only = [], False
        start = len(self.responses)
        self.stated_pairs += [(start + better, start + worse) for better, worse in other.stated_pairs]
        self.responses += other.responses


class PromptSampler:
    """Chooses `size` random prompts of a stream, each with all of its responses, however far apart they come.

    It keeps the prompts with the lowest hashes, so memory stays small and the rows' order does not matter.
    """

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._kept: dict[bytes, AuditGroup] = {}
        self._cutoff: bytes | None = None

    def add(self, group: AuditGroup) -> None:
        key = repr((self._seed, group.prompt, group.reference, group.identity))
        digest = hashlib.sha256(key.encode()).digest()
        if digest in self._kept:
            self._kept[digest].merge(group)
        elif self._cutoff is None or digest < self._cutoff:
            self._kept[digest] = group
            if len(self._kept) > self._size:
                self._cutoff = max(self._kept)
                del self._kept[self._cutoff]

    @property
    def groups(self) -> list[AuditGroup]:
        """The chosen groups in random order, so that the first few are a random choice too."""
        return [self._kept[digest] for digest in sorted(self._kept)]
