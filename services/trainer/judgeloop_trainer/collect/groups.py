"""Makes the empty group that a row's samples will be collected in."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from judgeloop_common.recipe import Recipe
from judgeloop_common.routing import resolve_task
from judgeloop_store.records import Group

if TYPE_CHECKING:
    from judgeloop_store.data import Row


@dataclass(frozen=True)
class GroupFactory:
    """Gives each row's group its task: the row's environment if it has one, and else a task of the judge.

    Where there is no judge, `judge_tasks` is None and a row keeps the name that it gives.
    """

    recipe: Recipe
    judge_tasks: Collection[str] | None = None

    def new_group(self, row: "Row", *, id: int, slot: int, epoch: int) -> Group:
        return Group(
            id=id,
            slot=slot,
            epoch=epoch,
            row=row.index,
            origin=row.origin,
            task=self.task_of(row),
            prompt=row.prompt,
            prompt_ids=row.prompt_ids,
            reference=row.reference,
            extra=row.extra,
            messages=row.messages if self.recipe.environment_for(row.task) else None,
            images=row.images,
            original=row.original,
        )

    def task_of(self, row: "Row") -> str:
        if environment := self.recipe.environment_for(row.task):
            return environment
        if self.judge_tasks is None:
            return row.task or ""
        return resolve_task(row.task, self.judge_tasks)
