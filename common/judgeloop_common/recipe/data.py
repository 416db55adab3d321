"""The recipe's `data` section."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, JsonValue, PositiveFloat, PositiveInt, model_validator

from judgeloop_common.images import DEFAULT_MAX_PIXELS
from judgeloop_common.recipe.base import Section, expand_variables, to_path

HUB_PREFIX = "hf://datasets/"
DATA_SUFFIXES = ("parquet", "jsonl", "json", "ndjson", "csv", "tsv", "arrow", "gz", "zst", "xz", "bz2")
HELD_OUT_SPLITS = ("validation", "val", "valid", "dev", "test")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@(refs/\w+/\w+|[\w.-]+))?", re.ASCII)
_DATA_SUFFIX = re.compile(rf"\.({'|'.join(DATA_SUFFIXES)}|txt|xlsx?|zip|tgz)\Z", re.IGNORECASE)


def _is_hub_id(name: str) -> bool:
    """OWNER/NAME is a dataset on the Hub, unless it is named like a data file or OWNER is a folder here."""
    if not _HUB_ID.fullmatch(name) or _DATA_SUFFIX.search(name):
        return False
    return not to_path(name).parents[name.count("/") - 1].exists()


def _to_location(value: Any) -> Any:
    if isinstance(value, str) and "://" in (address := expand_variables(value)):
        if not address.startswith(HUB_PREFIX):
            raise ValueError(f"cannot read `{value}`. Give a file, or {HUB_PREFIX}OWNER/NAME/FILES.")
        return str(address)
    if isinstance(value, str) and _is_hub_id(value):
        return HUB_PREFIX + value
    return str(to_path(value)) if isinstance(value, str | Path) else value


class RowFormat(Section):
    """How a file's columns become a row."""

    fields: dict[str, str] | None = None
    """New field names for columns, such as {prompt: question, reference: answer, title: meta.title}."""
    prompt_template: str | None = None
    """A Jinja template over the row's fields that makes the user message, such as "Solve: {{ question }}"."""
    system_prompt: str | None = None
    """The system message of each row that has none, in its messages or as its `system`."""
    image_columns: list[str] | None = None
    """The columns that hold a row's images, in order. By default `images` and `image`."""


class Source(RowFormat):
    """One source of rows. The row format's keys default to the `data` section's; empty clears one."""

    path: Annotated[str, BeforeValidator(_to_location)]
    """A JSONL, JSON, CSV or parquet file, a pattern such as train-*.parquet, a dataset on the Hub as
    OWNER/NAME[@REVISION] or hf://datasets/OWNER/NAME[@REVISION]/PATTERN, a folder that `save_to_disk` wrote,
    or a folder of Harbor tasks."""
    subset: str | None = None
    """Which of a Hub dataset's configurations to read. By default its only or default one."""
    split: str | None = None
    """Which split of a Hub dataset or a `save_to_disk` folder to read. By default `train`, and under `val`
    the first that exists of `validation`, `val`, `valid`, `dev` and `test`."""
    task: str | None = None
    """The judge's task for all of these rows, whatever they name themselves."""
    weight: PositiveFloat | None = None
    """This source's part of the mix. Without weights an epoch has every row once."""
    limit: PositiveInt | None = None
    """Read only the first so many rows."""


def _to_sources(value: Any) -> Any:
    sources = value if isinstance(value, list) else [value]
    return [{"path": source} if isinstance(source, str | Path) else source for source in sources]


Sources = Annotated[list[Source], BeforeValidator(_to_sources), Field(min_length=1)]


class DataConfig(RowFormat):
    """The training and validation rows, and how they become prompts."""

    train: Sources
    """The training rows: a path, a source, or a list of them."""
    val: Sources | None = None
    """Held-out rows in the same forms, scored before and after training."""
    max_prompt_tokens: PositiveInt = 1024
    """Longer prompts are left out, and counted."""
    max_row_tokens: PositiveInt = 4096
    """Takes the place of `max_prompt_tokens` in supervised tuning, and counts the answers too."""
    max_image_pixels: PositiveInt = DEFAULT_MAX_PIXELS
    """A larger image is scaled down to this. For many models fewer pixels are fewer tokens."""
    chat_template_args: dict[str, JsonValue] = {}
    """Variables for the chat template, such as {enable_thinking: false}. A row's own
    `chat_template_kwargs` come first."""
    shuffle: bool = True
    """Give each epoch a new order. Otherwise rows come in the order of their files."""

    def row_format(self, source: Source) -> RowFormat:
        """Return the format of a source's rows: its own keys, and this section's for the rest."""
        keys = set(RowFormat.model_fields)
        return RowFormat(**self.model_dump(include=keys) | source.model_dump(include=keys, exclude_none=True))

    def split_names(self, source: Source) -> tuple[str, ...]:
        """Return the splits that a source may mean, in the order of preference."""
        if source.split:
            return (source.split,)
        is_held_out = any(source is each for each in self.val or ())
        return HELD_OUT_SPLITS if is_held_out else ("train",)

    @model_validator(mode="after")
    def _weights_make_sense(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give every source in `train` a `weight`, or none of them.")
        if any(source.weight for source in self.val or ()):
            raise ValueError("sources in `val` take no `weight`: every row is scored. `limit` takes fewer.")
        return self
