"""What one server takes of the request that we would like to send. It is learnt from the server's replies.

A URL does not tell which server is behind it, and a deployment's name does not tell its model. So the judge
sends everything, and goes without what an error names.
"""

import math
import re
from dataclasses import dataclass, replace

from judgeloop_judge.schemas import Schema

_NAMES_THE_FORMAT = r"response_format|json_object|text\.format|schema|grammar|structured output"
_FEATURES = {
    "store": r"\bstore\b",  # Gemini, Mistral
    "max_tokens": r"\bmax_tokens",  # if it was sent beside `max_completion_tokens`
    "max_completion_tokens": r"max_completion_tokens",  # Mistral, and older servers: `max_tokens` is sent
    "prompt_cache_key": r"prompt_cache_key",  # Azure's dated routes
    "cache_breakpoint": r"prompt_cache_(options|breakpoint)",
    "temperature": r"temperature",  # reasoning models, when it is a grader's own and not the user's
    "json_schema": _NAMES_THE_FORMAT,  # DeepSeek: `json_object` is sent
    "json_object": _NAMES_THE_FORMAT,  # Anthropic: the prompt alone states the format
}
"""What a request can do without, in the order of trying, and the words by which an error names it."""
_SCHEMA_TOO_LARGE = re.compile(r"too (large|complex|many|long)|exceed", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """The form of request that one endpoint takes."""

    refused: frozenset[str] = frozenset()
    """Keys of `_FEATURES`."""
    too_many_properties: float = math.inf
    """A schema with this many properties was refused for its size. Smaller ones are still sent."""
    bills_cache_writes: bool = False
    overran_limit: bool = False
    """It ignores `max_completion_tokens`, as Ollama does, so `max_tokens` is sent too."""
    key_header: str = "Authorization"

    def takes(self, feature: str) -> bool:
        return feature not in self.refused

    def takes_schema(self, schema: Schema) -> bool:
        return self.takes("json_schema") and len(schema["properties"]) < self.too_many_properties

    def without(self, feature: str) -> "Dialect":
        return replace(self, refused=self.refused | {feature})

    def simpler(self, error: str, schema: Schema) -> list["Dialect"]:
        """Return a dialect for each feature that this error names, in which that feature is given up."""
        named = [name for name, words in _FEATURES.items() if re.search(words, error, re.IGNORECASE)]
        return [
            replace(self, too_many_properties=min(len(schema["properties"]), self.too_many_properties))
            if name == "json_schema" and _SCHEMA_TOO_LARGE.search(error)
            else self.without(name)
            for name in named
        ]

    def joined(self, learnt: "Dialect") -> "Dialect":
        """Add what one call has learnt to what other calls have learnt meanwhile."""
        return replace(
            self,
            refused=self.refused | learnt.refused,
            too_many_properties=min(self.too_many_properties, learnt.too_many_properties),
            key_header=self.key_header if learnt.key_header == "Authorization" else learnt.key_header,
        )
