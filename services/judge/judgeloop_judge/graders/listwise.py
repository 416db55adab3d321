"""A whole group in one call. Side by side, a judge tells apart responses that it would rate alike."""

import asyncio
import random
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tasks import MAX_CRITERIA, ListwiseTask
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge import schemas
from judgeloop_judge.backends.base import Query
from judgeloop_judge.case import Case, Failed, Grade, Rejected, Row
from judgeloop_judge.graders.base import Kit
from judgeloop_judge.graders.prompting import GROUND_RULES, background, sections
from judgeloop_judge.text import fence, select

_TOP = 10
_INSTRUCTIONS = (
    f"You compare responses to one prompt, and rate each from 0 to {_TOP} by how well it meets the goal. "
    "A better response must get a higher rating, and the gap should show how much better it is. Their "
    f"order means nothing. Give a one-sentence reason before each rating. {GROUND_RULES}"
)
_TOO_LONG = "The group is too long for the judge's model. Use smaller groups, or a longer context."
_RATING = schemas.record({"reason": schemas.TEXT, "rating": schemas.one_of(range(_TOP + 1))})


class Listwise:
    def __init__(self, config: ListwiseTask, kit: Kit) -> None:
        self._config = config
        self._model = kit.model()
        self.fingerprint = [self._model.identity, _INSTRUCTIONS, config.goal]

    def score_range(self, row: Row) -> tuple[float, float]:
        background(self._config, row, self._config.context)
        return 0, 1

    async def grade(self, case: Case) -> Grade:
        text = select(case.response.text, self._config.read)
        if not text.strip():
            return Grade(0.0, rationale="There is no answer.")
        work = case.group.shared_work
        if self not in work:
            work[self] = asyncio.create_task(self._compare(case))
        entry = (await work[self])[text]
        return Grade(entry["rating"] / _TOP, rationale=entry["reason"])

    async def _compare(self, case: Case) -> dict[str, Any]:
        """The verdict on each distinct text. Equal texts are shown once, so they score alike."""
        config = self._config
        selected = (select(response.text, config.read) for response in case.group.responses)
        texts = [text for text in dict.fromkeys(selected) if text.strip()]
        if len(texts) > MAX_CRITERIA:
            raise InputError(f"A listwise grader compares at most {MAX_CRITERIA} responses.")
        if not case.group.keep_order:
            texts.sort()
            # Seeded by the texts, so that the same group finds its verdict in the cache.
            random.Random(None if case.group.fresh else repr(texts)).shuffle(texts)
        named = {f"response_{i}": text for i, text in enumerate(texts, 1)}
        query = Query(
            _INSTRUCTIONS,
            sections({"Goal": config.goal} | background(config, case.row, config.context)),
            "\n\n".join(fence(name, text) for name, text in named.items()),
            schemas.numbered(response=(len(texts), _RATING)),
        )
        try:
            verdict = await self._model.write(query, case)
        except Rejected as rejection:
            if str(rejection) == "too_long" and len(texts) > 1:  # which is no one sample's fault
                raise Failed(pb.FAILURE_NO_VERDICT, _TOO_LONG) from None
            raise
        return {text: verdict[name] for name, text in named.items()}
