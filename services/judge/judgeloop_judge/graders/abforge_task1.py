"""ABForge's first task: name a paper's ablation objectives."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.abforge import AbforgeTask1
from judgeloop_common.recipe.tasks import Criterion
from judgeloop_judge.case import Case, Grade, Rejected, Row
from judgeloop_judge.graders.base import Kit
from judgeloop_judge.graders.coverage import MAX_LISTED, MAX_REFERENCES, Matcher
from judgeloop_judge.graders.criteria import decoded, joined_elements, parse_rubric, require_closed
from judgeloop_judge.graders.prompting import required
from judgeloop_judge.graders.rules import excess
from judgeloop_judge.text import blocks, count_openings, estimate_tokens, tagged

_SUBJECT = "The references and the items are ablation objectives: a component to ablate, and the question."
_WRAPPERS = ("Candidate", "Selected_Experiment", "Investigation_Focus")
_LABEL = re.compile(
    r"^[ \t]*[-*][ \t]*(?:\*\*)?(Target Module|Research Question)(?:\*\*)?[ \t]*:(?:\*\*)?",
    re.IGNORECASE | re.MULTILINE,
)


class Pair(NamedTuple):
    target: str
    question: str


def parse_pairs(result: str) -> list[Pair]:
    """A bullet's text runs to the next label, so that a question cannot hide its length on further lines."""
    pairs, target = [], ""
    pieces = _LABEL.split(result)
    for label, text in zip(pieces[1::2], map(str.strip, pieces[2::2]), strict=True):
        if label[0] in "Tt":
            target = text
        elif target and text:
            pairs.append(Pair(target, text))
            target = ""
    return pairs


def parse_candidates(candidates: Any, config: AbforgeTask1) -> list[Criterion]:
    candidates = joined_elements(decoded(candidates, "The row's `candidates`"))
    if isinstance(candidates, list):
        candidates = [_with_text(candidate) for candidate in candidates]
    if isinstance(candidates, str) and any(count_openings(candidates, tag) for tag in _WRAPPERS):
        texts = _candidate_texts(candidates)
    else:
        texts = [reference.text for reference in parse_rubric(candidates, "candidates")]
    if not (0 < len(texts) <= MAX_REFERENCES and all(texts)):
        raise InputError(
            f"The row's `candidates` need 1 to {MAX_REFERENCES} <Candidate> blocks, "
            "each with an <Investigation_Focus>."
        )
    central = [any(word.lower() in text.lower() for word in config.central_keywords) for text in texts]
    return [
        Criterion(text=text, weight=config.central_weight if is_central else config.other_weight)
        for text, is_central in zip(texts, central, strict=True)
    ]


def _with_text(candidate: Any) -> Any:
    """An object whose keys are the names of the tags."""
    fields = {key.lower(): value for key, value in candidate.items()} if isinstance(candidate, dict) else {}
    focus, description = fields.get("investigation_focus"), fields.get("description_text") or ""
    return {"text": f"{focus}\n{description}"} if focus else candidate


def _candidate_texts(xml: str) -> list[str]:
    require_closed(xml, [*_WRAPPERS, "Description_Text"], "The row's `candidates`")
    if max(count_openings(xml, tag) for tag in _WRAPPERS) > MAX_REFERENCES:
        return []
    pieces = re.split(r"(?=<Candidate[\s>])|(?<=</Candidate>)", xml, flags=re.IGNORECASE)
    for tag in _WRAPPERS[1:]:  # where no <Candidate> parts them, each reference runs up to the next
        pieces = [part for piece in pieces for part in _split_if_repeated(piece, tag)]
    return [_candidate_text(piece) for piece in pieces if any(any(blocks(piece, tag)) for tag in _WRAPPERS)]


def _split_if_repeated(xml: str, tag: str) -> list[str]:
    return re.split(rf"(?=<{tag}[\s>])", xml, flags=re.IGNORECASE) if count_openings(xml, tag) > 1 else [xml]


def _candidate_text(block: str) -> str:
    focus = tagged(block, "Investigation_Focus") or tagged(block, "Selected_Experiment")
    description = tagged(block, "Description_Text")
    return f"{focus}\n{description}" if focus and description and description not in focus else focus or ""


def count_penalty(pairs: int, references: int, config: AbforgeTask1) -> float:
    mild = max(0, min(pairs, config.max_pairs) - references - config.spare_pairs)
    steep = max(0, pairs - config.max_pairs)
    return min(config.max_count_penalty, config.count_penalty * mild + config.excess_count_penalty * steep)


def verbosity_penalty(pairs: Sequence[Pair], config: AbforgeTask1) -> float:
    units = sum(
        excess(len(p.question.split()), config.max_question_words, config.verbosity_unit) for p in pairs
    )
    return min(config.max_verbosity_penalty, config.verbosity_penalty * units)


def doubling_penalty(targets: Sequence[str], config: AbforgeTask1) -> float:
    """As in ABForge, what stands in parentheses counts as shared words, but not towards containment."""
    plain = [" ".join(_words(re.sub(r"\([^()]*\)", " ", target)) or _words(target)) for target in targets]
    words = [set(_words(target)).difference(config.generic_words) for target in targets]

    def repeat(i: int, j: int) -> bool:
        shorter, longer = sorted((plain[i], plain[j]), key=len)
        if len(shorter) >= config.repeat_min_characters and shorter in longer:
            return True
        shared, fewer = len(words[i] & words[j]), min(len(words[i]), len(words[j]))
        return shared >= config.repeat_min_words and shared / fewer > config.repeat_overlap

    repeats = sum(any(repeat(i, j) for j in range(i)) for i in range(len(plain)))
    return min(config.max_doubling_penalty, config.doubling_penalty * repeats)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def paper(row: Row) -> Any:
    return required(row, "paper_context", "content")


def rounded(score: float, parts: dict[str, float], rationale: Any) -> Grade:
    """Without binary fractions' residue, so that 0.725 - 0.15 reads 0.575."""
    return Grade(round(max(0.0, score), 12), {name: round(v, 12) for name, v in parts.items()}, rationale)


class Objectives:
    def __init__(self, config: AbforgeTask1, kit: Kit) -> None:
        self._config = config
        self._matcher = Matcher(kit.model())
        self.fingerprint = [self._matcher.fingerprint, _SUBJECT]

    def score_range(self, row: Row) -> tuple[float, float]:
        self._references(row)
        paper(row)
        return 0, 1

    async def grade(self, case: Case) -> Grade:
        config, references = self._config, self._references(case.row)
        result = tagged(case.response.text, config.tag) or ""
        pairs = parse_pairs(result)
        if len(pairs) > MAX_LISTED:
            raise Rejected("too_many_items")
        factor = {0: 0, 1: config.single_pair_factor}.get(len(pairs), 1)
        too_long = excess(estimate_tokens(result), config.max_tokens, config.length_unit)
        penalties = {
            "length_penalty": config.length_penalty * too_long,
            "count_penalty": count_penalty(len(pairs), len(references), config),
            "rq_verbosity_penalty": verbosity_penalty(pairs, config),
            "doubling_penalty": doubling_penalty([pair.target for pair in pairs], config),
        }
        coverage = Grade(0.0, rationale=[])
        if factor > sum(penalties.values()):  # otherwise no verdict could lift the score above 0
            items = [f"Target Module: {pair.target} | Research Question: {pair.question}" for pair in pairs]
            about_row = {"Subject": _SUBJECT, "Paper": paper(case.row)}
            coverage = await self._matcher.grade(references, items, about_row, case)
        parts = {"candidate_score": coverage.score, "format_factor": factor, **penalties}
        parts |= {"n_pairs": len(pairs), "n_gt": len(references)}
        return rounded(coverage.score * factor - sum(penalties.values()), parts, coverage.rationale)

    def _references(self, row: Row) -> list[Criterion]:
        return parse_candidates(required(row, "candidates"), self._config)
