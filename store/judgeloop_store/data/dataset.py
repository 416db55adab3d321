"""The rows of a run: tokenised once, filtered by length, and mixed in an order that can be repeated."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.data import DataConfig, Source
from judgeloop_store.data.locations import find_files
from judgeloop_store.data.mixing import epoch_order, rows_per_epoch
from judgeloop_store.data.tokenising import tokenised_table
from judgeloop_store.images import ContextImage
from judgeloop_store.tokens import Tokens, Turn

if TYPE_CHECKING:
    from judgeloop_store.tokenizer import PolicyTokenizer

_WHOLE_ROWS_ARE_SHOWN = (
    "The policy is now shown each row's system message, tools, earlier tool calls and chat_template_kwargs, "
    "and ShareGPT's turns as messages."
)


@dataclass(frozen=True)
class Answer:
    """What supervised tuning learns from a row. The fields are those of a `Sample`."""

    text: str
    tokens: Tokens
    turns: Sequence[Turn]


@dataclass(frozen=True)
class Row:
    """One row of data, with its prompt tokenised."""

    index: int
    origin: str
    """This says where the row came from, as "FILE, row N"."""
    task: str | None
    prompt: str
    """The judge reads this: a lone user message as it is, or else a transcript with roles."""
    prompt_ids: NDArray[np.int32]
    """The policy is given these ids, [prompt tokens]."""
    reference: str | None
    extra: dict[str, Any]
    """These are the row's other fields, with those of verl's extra_info among them."""
    stored_messages: str | None = None
    """This is `messages` in JSON, or None if they are only `prompt` as the user's message."""
    images: Sequence[ContextImage] = ()
    original: dict[str, Any] = field(default_factory=dict)
    """These are the cells that reading has taken or changed. See `original_cells`."""
    answer: Answer | None = None
    """Only a row that was loaded for supervised tuning has one."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The prompt before the chat template, which an episode goes on from."""
        return json.loads(self.stored_messages or "null") or [{"role": "user", "content": self.prompt}]


class _Part:
    """One source's table, and the positions in it of the rows that fit."""

    def __init__(self, source: Source, file_names: list[str], table: pa.Table, max_tokens: int) -> None:
        self.source, self._file_names, self._table = source, file_names, table
        self.lengths: NDArray[np.int32] = table["length"].to_numpy()
        self.kept = np.flatnonzero(self.lengths <= max_tokens)
        # Indexing the table itself would walk through all of its batches each time.
        self._batches = table.to_batches()
        self._starts = list(accumulate(map(len, self._batches), initial=0))

    def cells(self, position: int) -> dict[str, Any]:
        which = bisect_right(self._starts, position) - 1
        batch = self._batches[which]
        return {name: batch[name][position - self._starts[which]] for name in batch.column_names}

    def origin(self, cells: dict[str, Any]) -> str:
        return f"{self._file_names[cells['file'].as_py()]}, row {cells['number'].as_py()}"

    def text_bytes(self) -> NDArray[np.int64]:
        sizes = [
            pc.binary_length(self._table[name]).fill_null(0) for name in ("prompt", "reference", "extra")
        ]
        return np.sum([size.to_numpy()[self.kept] for size in sizes], axis=0)  # type: ignore[no-any-return]

    def image_counts(self) -> NDArray[np.int32]:
        return pc.list_value_length(self._table["images"]).to_numpy()[self.kept]  # type: ignore[no-any-return]

    def kept_values(self, column: str) -> list[Any]:
        values = self._table[column].to_pylist()
        return [values[position] for position in self.kept]


class Dataset:
    """Rows by index. Only their lengths are in memory; the rest is read from the cache when asked for."""

    def __init__(self, parts: list[_Part], shuffle: bool, too_long: str) -> None:
        """`too_long` words which rows are left out, as in "Prompts beyond data.max_prompt_tokens"."""
        self._parts, self._shuffle, self._too_long = parts, shuffle, too_long
        self.source_names = _short_names([part.source.path for part in parts])
        self._sizes = [len(part.kept) for part in parts]
        self._starts = np.cumsum([0, *self._sizes])
        self._takes = rows_per_epoch(self._sizes, [part.source.weight for part in parts])
        self.epoch_length = sum(self._takes)
        self.prompt_lengths = np.concatenate([part.lengths[part.kept] for part in parts])
        """A supervised row's length includes its answers."""
        self.overlong = sum(len(part.lengths) for part in parts) - len(self)
        """This many rows were left out for being too long."""
        self.tasks: set[str | None] = {task for part in parts for task in part.kept_values("task")}
        self.digest = self._digest_of("digest")
        """This hash covers the rows and their order, but not where they are stored or in which format."""
        self.corrections: dict[str, str] = {}
        """This maps a digest that an earlier release gave these rows to what is now read differently."""
        has_literal_reading = all(None not in part.kept_values("literal_digest") for part in parts)
        if has_literal_reading and (earlier := self._digest_of("literal_digest")) != self.digest:
            self.corrections[earlier] = _WHOLE_ROWS_ARE_SHOWN

    def _digest_of(self, column: str) -> str:
        digest = hashlib.sha256(json.dumps([self._sizes, self._takes, self._shuffle]).encode())
        for part in self._parts:
            digest.update(b"".join(part.kept_values(column)))
        return digest.hexdigest()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < len(self):
            raise IndexError(index)
        which = self._part_of(index)
        part = self._parts[which]
        cells = part.cells(int(part.kept[index - self._starts[which]]))
        return Row(
            index=int(index),
            origin=part.origin(cells),
            task=cells["task"].as_py(),
            prompt=cells["prompt"].as_py(),
            prompt_ids=cells["prompt_ids"].values.to_numpy().copy(),
            reference=cells["reference"].as_py(),
            extra=json.loads(cells["extra"].as_py()),
            stored_messages=cells["messages"].as_py(),
            images=[_context_image(image) for image in cells["images"]],
            original=json.loads(cells["original"].as_py() or "{}"),
            answer=_answer(cells) if cells["answer"].is_valid else None,
        )

    def _part_of(self, index: int) -> int:
        return int(np.searchsorted(self._starts, index, side="right")) - 1

    def source_of(self, index: int) -> str:
        """Return the name under which the metrics list this row's source."""
        return self.source_names[self._part_of(index)]

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def order(self, seed: int, epoch: int) -> Sequence[int]:
        """Return an epoch's row indices. No index comes twice."""
        return epoch_order(self._sizes, self._takes, seed if self._shuffle else None, epoch)

    def describe_overlong(self) -> str:
        """Say how many rows were left out, and where the first is. The dataset must have such rows."""
        part = next(part for part in self._parts if len(part.kept) < len(part.lengths))
        first = int(np.setdiff1d(np.arange(len(part.lengths)), part.kept)[0])
        total = self.overlong + len(self)
        return (
            f"{self._too_long} are left out: {self.overlong:,} of {total:,}. "
            f"The first is {part.origin(part.cells(first))}, with {part.lengths[first]:,} tokens."
        )

    def text_bytes(self) -> NDArray[np.int64]:
        """Return how much of each row a judge could be shown: its prompt, reference and other fields."""
        return np.concatenate([part.text_bytes() for part in self._parts])

    def image_counts(self) -> NDArray[np.int32]:
        return np.concatenate([part.image_counts() for part in self._parts])

    def row_digests(self) -> set[bytes]:
        """Two datasets have a digest in common for each row that is in both."""
        return {digest for part in self._parts for digest in part.kept_values("digest")}


def _short_names(paths: list[str]) -> list[str]:
    """Name each path by as few of its last parts as tell all of them apart."""
    split = [path.split("/") for path in paths]
    for count in range(1, max(map(len, split))):
        names = ["/".join(parts[-count:]) for parts in split]
        if len(set(names)) == len(set(paths)):
            return names
    return paths


def _answer(cells: dict[str, Any]) -> Answer:
    turns = [
        Turn(turn["keep"], np.array(turn["given"], np.int32), turn["sampled"])
        for turn in cells["turns"].as_py()
    ]
    return Answer(cells["answer"].as_py(), cells["answer_ids"].values.to_numpy().copy(), turns)


def _context_image(cell: pa.StructScalar) -> ContextImage:
    """Read an image's cell. Its file stays in the mapped table until it is needed."""
    ids = cell["ids"].values.to_numpy().copy()
    return ContextImage(cell["name"].as_py(), ids, memoryview(cell["file"].as_buffer()))


def load_data(recipe: Recipe, tokenizer: "PolicyTokenizer") -> tuple[Dataset, Dataset | None]:
    """Return the recipe's training rows, and its validation rows if it has any."""
    data = recipe.data
    load = partial(
        load_sources,
        data=data,
        tokenizer=tokenizer,
        recipe=recipe,
        with_answers=recipe.algorithm.is_supervised,
    )
    return load(data.train), load(data.val) if data.val else None


def load_sources(
    sources: Sequence[Source],
    data: DataConfig,
    tokenizer: "PolicyTokenizer",
    recipe: Recipe | None = None,
    *,
    with_answers: bool = False,
) -> Dataset:
    """Read and tokenise these sources as one dataset. Without a `recipe`, no row has an environment.

    `with_answers` loads them for supervised tuning.
    """
    what, limit_key = ("row", "max_row_tokens") if with_answers else ("prompt", "max_prompt_tokens")
    limit, parts = getattr(data, limit_key), []
    for source in sources:
        files = find_files(source.path, source.subset, data.split_names(source))
        table = tokenised_table(files, source, data, tokenizer, recipe, with_answers=with_answers)
        if not len(table):
            raise InputError(f"{source.path} has no rows.")
        part = _Part(source, list(files), table, limit)
        if not len(part.kept):
            shortest = part.origin(part.cells(int(part.lengths.argmin())))
            raise InputError(
                f"Every {what} in {source.path} is beyond data.{limit_key} ({limit}). "
                f"The shortest has {part.lengths.min()} tokens: {shortest}."
            )
        parts.append(part)
    return Dataset(parts, data.shuffle, f"{what.capitalize()}s beyond data.{limit_key}")
