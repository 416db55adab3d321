"""The corrections that judgeloop has made to its own graders and environments, and the hashes that they give.

A run refuses to resume under another grader, and tells graders apart by a hash. A correction changes scores,
so it changes that hash too. But it is no change of the user's, so a run that began before it goes on, and
its manifest records what was corrected.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any


@dataclass(frozen=True)
class Correction:
    """A change in how some kinds of grader or environment score."""

    what: str
    """A sentence for the manifest of a run that resumes across it."""
    kinds: Collection[str] | None = None
    """The values of `grader` or `kind` that it applies to. None means all of them."""
    settings: Collection[str] = ()
    """Settings that it added or gave another default, in which an earlier recipe may therefore differ."""
    earlier_fingerprint: Mapping[str, Any] = field(default_factory=dict)
    """Entries of the fingerprint that it makes some users change, with their values before."""
    fingerprint_entries: Collection[str] = ()
    """Entries that it added to the fingerprint. It does not apply to a fingerprint that has none of them."""

    def applies_to(self, kinds: Collection[str], fingerprint: Any) -> bool:
        """Return whether it changed the hash of a grader or environment of these kinds, with this
        fingerprint.
        """
        if self.kinds is not None and not set(self.kinds) & set(kinds):
            return False
        return not self.fingerprint_entries or any(name in fingerprint for name in self.fingerprint_entries)


# Oldest first. Only ever append to these tables: stored hashes depend on their order.
GRADER_CORRECTIONS = (
    Correction(
        "Every thinking block, of every model family, is left out of the answer. A response keeps "
        "the tags that are special tokens, and ends where its chat template ends a turn."
    ),
    Correction(
        "Points, levels and penalties in a rubric's text count, and its headings are no criteria.",
        kinds=("rubric", "coverage", "abforge_task2"),
        settings=("rubric_field",),
    ),
    Correction(
        "Task 1's judge sees neither a candidate's description nor the end of a long question, and repeated "
        "targets are found by ABForge's rule.",
        kinds=("abforge_task1",),
        settings=("generic_words",),
    ),
    Correction(
        "ABForge's tasks ask their model at temperature 0.",
        kinds=("abforge_task1", "abforge_task2"),
        settings=("extra_body",),
    ),
    Correction("`math` grades the last final answer, whole and in any script.", kinds=("math",)),
    Correction("`repetition` reads every script, and counts runs of one character.", kinds=("repetition",)),
    Correction(
        "`length` estimates tokens by script, and gives a part of the text its share of the policy's count.",
        kinds=("length",),
    ),
    Correction(
        "A criterion of a row's rubric that has `required` or a `group` counts as such.",
        kinds=("rubric", "abforge_task2"),
    ),
    Correction(
        "A model that writes is told the verdict's format. Coverage rates an item's specificity beside "
        "the reference that cites it.",
        kinds=(
            *("rubric", "scale", "equivalence", "coverage", "listwise", "pairwise"),
            *("abforge_task1", "abforge_task2"),
        ),
    ),
)
ENVIRONMENT_CORRECTIONS = (
    Correction("Each model family's own tool calls are made, and no call inside thinking is."),
    Correction(
        "The policy's processes and the image's entrypoint are alive for the tests, each phase has its own "
        "network, and a task gets the memory and processors that it asks for.",
        kinds=("harbor",),
        earlier_fingerprint={"allow_network": False},
    ),
    Correction("An action that the server's schema refuses costs `mistake_reward`.", kinds=("openenv",)),
    Correction(
        "The files that a sandbox's file imports are part of its environment's hash.",
        kinds=("harbor",),
        fingerprint_entries=("imports",),
    ),
    Correction(
        "The local scripts that an MCP server's command runs are part of its environment's hash.",
        kinds=("mcp",),
        fingerprint_entries=("scripts",),
    ),
)


@dataclass(frozen=True)
class ContentHash:
    """The hash of a grader, an environment or a dataset."""

    current: str
    corrections: Mapping[str, str] = field(default_factory=dict)
    """For each hash that an earlier release gave the same thing, what has been corrected since."""


def corrected_hash(
    settings: Mapping[str, Any], fingerprint: Any, kinds: Collection[str], table: Sequence[Correction]
) -> ContentHash:
    """Hash a grader or an environment of these `kinds`, as it is now and before each correction."""
    applied = [each for each in table if each.applies_to(kinds, fingerprint)]
    corrections = {}
    for count in range(len(applied)):
        later = applied[count:]
        changed_settings = {name for correction in later for name in correction.settings}
        added_entries = {name for correction in later for name in correction.fingerprint_entries}
        before: Any = _without(fingerprint, added_entries) if added_entries else fingerprint
        fingerprints = [
            before,
            *(before | each.earlier_fingerprint for each in later if each.earlier_fingerprint),
        ]
        for old_settings, old_fingerprint in product(
            (settings, _without(settings, changed_settings)), fingerprints
        ):
            corrections[_hash(old_settings, old_fingerprint, count)] = " ".join(each.what for each in later)
    return ContentHash(_hash(settings, fingerprint, len(applied)), corrections)


def _hash(settings: Mapping[str, Any], fingerprint: Any, correction_count: int) -> str:
    hashed = [settings, fingerprint, correction_count] if correction_count else [settings, fingerprint]
    return hashlib.sha256(json.dumps(hashed, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _without(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return the settings without these `names`, also in the parts of a `weighted` grader."""
    kept = {name: value for name, value in settings.items() if name not in names}
    if "parts" in kept:
        kept["parts"] = {name: _without(part, names) for name, part in kept["parts"].items()}
    return kept
