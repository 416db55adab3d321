"""What every section of a recipe has in common."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from judgeloop_common.recipe.unknown_keys import advice_on

ANY_PORT_VARIABLE = "_JUDGELOOP_ANY_PORT"
"""Set by a command for the services that it starts: a port that the recipe leaves out is any free one."""

VARIABLE = re.compile(r"\$(?:(?P<bare>[A-Za-z_]\w*)|\{(?P<braced>[^}]*)\})", re.ASCII)


class LocatedText(str):
    """A scalar of a recipe as it was typed."""

    folder: Path
    """The folder of the file that it came from, in case it is a path."""
    value: Any
    """The number or truth value that it spells, in case one is wanted. Otherwise the text."""


def variable_value(variable: re.Match[str]) -> str:
    """Return the value for a match of `VARIABLE`. An empty one would make another path, so it raises."""
    if not (value := os.environ.get(variable["bare"] or variable["braced"])):
        raise ValueError(f"the environment variable {variable[0]} is not set. Set it, or write the path out.")
    return value


def expand_variables(value: Any) -> Any:
    """Fill in $NAME and ${NAME} in a recipe's path or URL, unless a file really has such a name."""
    if not (isinstance(value, LocatedText) and VARIABLE.search(value)):
        return value
    # A resolved recipe's paths are absolute, and may name a file that is yet to be made in such a folder.
    literal = re.sub(r"(\$[^/]*)/[^$]*$", r"\1", value) if value.startswith("/") else value
    if os.path.lexists(value.folder / literal):
        return value
    expanded = LocatedText(VARIABLE.sub(variable_value, value))
    expanded.folder = value.folder
    return expanded


def to_path(value: str | Path) -> Path:
    """Return the absolute path that a recipe means. Raises ValueError for a variable that is not set."""
    return _located(expand_variables(value))


def _located(value: str | Path) -> Path:
    folder = value.folder if isinstance(value, LocatedText) else Path.cwd()
    return (folder / Path(value).expanduser()).resolve()


def _to_path(value: Any) -> Any:
    return to_path(value) if isinstance(value, str | Path) else value


def _to_model_name(value: Any) -> Any:
    value = expand_variables(value)
    if isinstance(value, str) and value and (value[0] in "./~" or _located(value).is_dir()):
        return str(_located(value))
    return value


def _kinds(annotation: Any) -> Iterator[Any]:
    """Return the types that a field is made of, at any depth."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from map(type, arguments)
    elif origin is None or annotation == JsonValue:
        yield annotation
    else:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _kinds(argument)


def _takes_numbers(annotation: Any) -> bool:
    """Return whether a field's scalars may be numbers.

    A section inside the field decides for its own keys.
    """
    kinds = list(_kinds(annotation))
    has_section = any(isinstance(kind, type) and issubclass(kind, BaseModel) for kind in kinds)
    return not has_section and any(kind in (bool, int, float, JsonValue, Any) for kind in kinds)


def with_numbers(value: Any) -> Any:
    """Return the value with the numbers and truth values that its scalars spell. Keys stay text."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return value.value if isinstance(value, LocatedText) else value


RecipePath = Annotated[Path, BeforeValidator(_to_path)]
"""A path, relative to the recipe that names it, or to the working folder if given on the command line."""

ModelName = Annotated[str, BeforeValidator(_to_model_name), Field(min_length=1)]
"""A folder, found like a `RecipePath`, or else a Hugging Face Hub id."""

Addresses = str | Annotated[list[str], Field(min_length=1)]
Port = Annotated[int, Field(ge=0, le=65535)]
Share = Annotated[float, Field(gt=0, le=1)]
DType = Literal["auto", "float32", "bfloat16"]


class Section(BaseModel):
    """The base of every part of a recipe. It is immutable, and refuses unknown keys.

    The docstring under a field is that key's entry in docs/recipe-reference.md.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                advice = advice_on(str(key), data[key], cls.__name__, list(cls.model_fields))
                raise ValueError(f"unknown key `{key}`. {advice}")
        return data

    @model_validator(mode="before")
    @classmethod
    def _read_numbers_where_wanted(cls, data: Any) -> Any:
        """`4.10` is a number as a temperature or in a free-form mapping, and stays as typed as a name."""
        if not isinstance(data, dict):
            return data
        keys = data.keys() & cls.model_fields.keys()
        numeric = [key for key in keys if _takes_numbers(cls.model_fields[key].annotation)]
        return data | {key: with_numbers(data[key]) for key in numeric}


class Tls(Section):
    """The certificate with which a service encrypts its ports."""

    cert: RecipePath
    """The certificate chain, in PEM form. It must name the host that callers use."""
    key: RecipePath
    """The certificate's private key."""


class Listener(Section):
    """Where a service listens."""

    host: str = "127.0.0.1"
    """The address to bind. Any but loopback needs JUDGELOOP_TOKEN or `allow_unauthenticated`."""
    http_port: Port | None = None
    """0 is any free port. By default `run` takes a free one, and `serve` takes 6010 for the judge,
    6020 for rollout and 6030 for the trainer."""
    grpc_port: Port | None = None
    """By default the HTTP port plus 1000, or a free one if the HTTP port is."""
    allow_unauthenticated: bool = False
    """Without a token, serve every account and machine that can reach the port. Web pages stay shut out."""
    tls: Tls | None = None
    """Encrypt both HTTP and gRPC. Callers find a private authority's certificate in JUDGELOOP_CA_FILE."""
    drain_seconds: Annotated[float, Field(ge=0)] = 15
    """How long calls in flight may go on after SIGTERM."""
