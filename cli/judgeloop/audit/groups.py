"""What an audit is made on: prompts, each with some answers."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations


@dataclass(frozen=True)
class Answer:
    """Two answers are equal if the judge cannot tell them apart."""

    text: str
    extra_json: str
    """The other fields of its row. They never hold a label."""
    tokens: int | None = None
    truncated: bool = False
    origin: str = field(default="", compare=False)
    label: float | None = field(default=None, compare=False)
    recorded: float | None = field(default=None, compare=False)
    """The score that a past run gave it."""
    images: tuple[bytes, ...] = field(default=(), repr=False)
    """Those of an episode's observations."""


@dataclass
class Group:
    task: str | None
    prompt: str
    reference: str | None
    answers: list[Answer]
    stated_pairs: list[tuple[int, int]] = field(default_factory=list)
    made_up: bool = False
    """The row had no answer, so it has one only for the probes to work on."""
    step: int | None = None
    identity: str = ""
    """What sets it apart from another group with the same prompt and reference."""
    read_images: Callable[[], list[bytes]] = list
    """The prompt's, on demand, since most of a file's groups are not drawn."""

    @cached_property
    def images(self) -> list[bytes]:
        return self.read_images()

    @property
    def preferences(self) -> list[tuple[int, int]]:
        """The indices of the better and the worse answer, for each pair that the labels tell apart."""
        labelled = [(i, answer.label) for i, answer in enumerate(self.answers) if answer.label is not None]
        return self.stated_pairs + [(i, j) for (i, a), (j, b) in permutations(labelled, 2) if a > b]

    def absorb(self, other: "Group") -> None:
        if other.made_up:
            return
        if self.made_up:
            self.answers, self.made_up = [], False
        start = len(self.answers)
        self.stated_pairs += [(start + better, start + worse) for better, worse in other.stated_pairs]
        self.answers += other.answers


class Draw:
    """A random `size` of the prompts in a stream, each with all of its answers, however far apart they come.

    A prompt's luck is its hash, so memory stays small and the order of the rows does not matter.
    """

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._kept: dict[bytes, Group] = {}
        self._cutoff: bytes | None = None

    def add(self, group: Group) -> None:
        key = repr((self._seed, group.prompt, group.reference, group.identity))
        luck = hashlib.sha256(key.encode()).digest()
        if luck in self._kept:
            self._kept[luck].absorb(group)
        elif self._cutoff is None or luck < self._cutoff:
            self._kept[luck] = group
            if len(self._kept) > self._size:
                self._cutoff = max(self._kept)
                del self._kept[self._cutoff]

    @property
    def groups(self) -> list[Group]:
        """In random order, so that the first few are a random sample too."""
        return [self._kept[luck] for luck in sorted(self._kept)]
