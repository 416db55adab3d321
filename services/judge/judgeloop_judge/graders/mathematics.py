"""Whether a final answer equals the reference, as math-verify reads both."""

import os
from pathlib import Path

from judgeloop_common.recipe.tasks import MathTask
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.case import Case, Failed, Grade, Rejected, Row
from judgeloop_judge.graders.base import Kit
from judgeloop_judge.graders.prompting import as_text, required
from judgeloop_judge.text import select
from judgeloop_judge.workers import WorkerError, Workers

_TAIL_CHARACTERS = 4000
"""A final answer is at the end, and math-verify's patterns take quadratic time on some texts."""


class Math:
    fingerprint = _TAIL_CHARACTERS

    def __init__(self, config: MathTask, kit: Kit) -> None:
        self._config = config
        file = Path(__file__).with_name("math_check.py")
        self._workers = Workers(file, "compare", min(4, os.cpu_count() or 1), config.timeout_seconds)
        kit.keep_running(self._workers.running(check=False))

    def score_range(self, row: Row) -> tuple[float, float]:
        required(row, "reference")
        return 0, 1

    async def grade(self, case: Case) -> Grade:
        answer = select(case.response.text, self._config.read)[-_TAIL_CHARACTERS:]
        if not answer:
            return Grade(0.0, rationale={"answer": None})
        reference = as_text(required(case.row, "reference"))[-_TAIL_CHARACTERS:]
        try:
            result = await self._workers.call(answer=answer, reference=reference)
        except TimeoutError:
            raise Rejected("timeout") from None
        except WorkerError as error:
            raise Failed(pb.FAILURE_NO_VERDICT, f"math-verify failed: {error}") from None
        if result is None:
            raise Failed(pb.FAILURE_NO_VERDICT, f"The reference holds no answer: {reference[:100]!r}")
        return Grade(float(result["correct"]), rationale={"answer": result["answer"]})
