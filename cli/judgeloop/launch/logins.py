"""Finds the logins that a job will lack. It gets variables, but no file such as ~/.netrc or ~/.aws."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.backends import OpenAIBackend

_GOOGLE = ("FSSPEC_GS_TOKEN", "FSSPEC_GCS_TOKEN", "FSSPEC_GS", "FSSPEC_GCS")
_AZURE = (
    *("AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"),
    *("AZURE_STORAGE_CLIENT_SECRET", "AZURE_CLIENT_SECRET", "FSSPEC_ABFS", "FSSPEC_AZ"),
)
_AMAZON = ("AWS_SECRET_ACCESS_KEY", "FSSPEC_S3_SECRET", "FSSPEC_S3")
_STORE_KEYS = {"s3": _AMAZON, "s3a": _AMAZON, "gs": _GOOGLE, "gcs": _GOOGLE, "abfs": _AZURE, "az": _AZURE}
"""The variables that can hold a cloud store's key, the usual one first, by the scheme of its URL."""


@dataclass(frozen=True)
class MissingLogin:
    """A service that the run calls, and for which no key goes along."""

    service: str
    advice: str
    takes_cloud_identity: bool = False
    """Whether it also accepts the identity that a cloud gives to its own machines."""

    def __str__(self) -> str:
        return f"The job would have no login for {self.service}. A login file stays here, so {self.advice}."


def missing_logins(recipe: Recipe, variables: Mapping[str, str], names_key: str) -> Iterator[MissingLogin]:
    """`variables` are those that go along, and `names_key` is the recipe's key that lists more of them."""
    is_offline = variables.get("WANDB_MODE") in ("offline", "dryrun", "disabled")
    if recipe.tracking.wandb and not is_offline and "WANDB_API_KEY" not in variables:
        yield MissingLogin("Weights & Biases", "set WANDB_API_KEY")

    scheme, mirror = urlsplit(recipe.mirror or "").scheme, f"the mirror {recipe.mirror}"
    if scheme == "hf" and "HF_TOKEN" not in variables:
        yield MissingLogin(mirror, "set HF_TOKEN")
    if (keys := _STORE_KEYS.get(scheme)) and not any(key in variables for key in keys):
        listed = f"{keys[0]}, and list it in {names_key}"
        wanted = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" if keys is _AMAZON else listed
        yield MissingLogin(mirror, f"set {wanted}", takes_cloud_identity=True)

    backends = recipe.judge.backends if recipe.starts_judge else []
    uses_entra = any(isinstance(each, OpenAIBackend) and each.auth == "entra" for each in backends)
    if uses_entra and "AZURE_CLIENT_SECRET" not in variables:
        advice = "set AZURE_CLIENT_ID, AZURE_CLIENT_SECRET and AZURE_TENANT_ID"
        yield MissingLogin("the judge's Entra ID", advice, takes_cloud_identity=True)
