"""Packs groups into rounds under a token budget."""

from judgeloop_trainer.learner.messages import Bundle, Round


class RoundPacker:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._open: Round = []
        self._room = budget

    def add(self, bundle: Bundle) -> list[Round]:
        """The rounds that are now full. A round is full when another group like this one would not fit."""
        full = []
        for part in self._split(bundle):
            if part.size > self._room:
                full += self.flush()
            self._open.append(part)
            self._room -= part.size
            if part.size > self._room:
                full += self.flush()
        return full

    def flush(self) -> list[Round]:
        closed, self._open, self._room = self._open, [], self._budget
        return [closed] if closed else []

    def _split(self, bundle: Bundle) -> list[Bundle]:
        """A group over the budget is cut into parts, each of which pays for the prompt again."""
        parts: list[Bundle] = []
        for completion in bundle.completions:
            if not parts or parts[-1].size + completion.size > self._budget:
                parts.append(Bundle(bundle.prompt, []))
            parts[-1].completions.append(completion)
        return parts
