"""What every section of a recipe has in common."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

ANY_PORT_VARIABLE = "_JUDGELOOP_ANY_PORT"
"""Set by a command for the services that it starts: a port that the recipe leaves out is any free one."""


class LocatedText(str):
    """A string that remembers the folder of the file it came from, in case it is a path."""

    folder: Path


def _to_path(value: Any) -> Any:
    if not isinstance(value, str | Path):
        return value
    folder = value.folder if isinstance(value, LocatedText) else Path.cwd()
    return (folder / Path(value).expanduser()).resolve()


def _to_model_name(value: Any) -> Any:
    if isinstance(value, str) and value and (value[0] in "./~" or _to_path(value).is_dir()):
        return str(_to_path(value))
    return value


RecipePath = Annotated[Path, BeforeValidator(_to_path)]
"""Relative to the recipe that names it, or to the working folder when given on the command line."""

ModelName = Annotated[str, BeforeValidator(_to_model_name), Field(min_length=1)]
"""A folder, found like a `RecipePath`, or else a Hugging Face Hub id."""

Addresses = str | Annotated[list[str], Field(min_length=1)]
Port = Annotated[int, Field(ge=0, le=65535)]
Share = Annotated[float, Field(gt=0, le=1)]
DType = Literal["auto", "float32", "bfloat16"]


class Section(BaseModel):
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
    def _name_the_nearest_key(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1, cutoff=0)
                advice = f"The nearest valid key is `{nearest[0]}`." if nearest else "It takes none."
                raise ValueError(f"unknown key `{key}`. {advice}")
        return data


class Tls(Section):
    cert: RecipePath
    """The certificate chain, in PEM form. It must name the host that callers use."""
    key: RecipePath
    """Its private key."""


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
    """Serve beyond loopback without a token."""
    tls: Tls | None = None
    """Encrypt both HTTP and gRPC. Callers find a private authority's certificate in JUDGELOOP_CA_FILE."""
    drain_seconds: Annotated[float, Field(ge=0)] = 15
    """How long calls in flight may go on after SIGTERM."""
