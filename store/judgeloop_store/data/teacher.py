"""Checks that a teacher reads a run's tokens as the policy does, since it is given those very ids."""

from collections.abc import Sequence

from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.model import ModelConfig
from judgeloop_store.data.dataset import Dataset
from judgeloop_store.tokenizer import PolicyTokenizer


def require_fitting_teacher(
    recipe: Recipe, policy: PolicyTokenizer, datasets: Sequence[Dataset]
) -> PolicyTokenizer | None:
    """Return the tokenizer of the recipe's teacher, if it has one. Raises if that one cannot teach."""
    if not (name := recipe.algorithm.teacher):
        return None
    try:
        model = ModelConfig(name=name, trust_remote_code=recipe.model.trust_remote_code)
    except ValueError:
        model = None
    if model is None or model.name != name:
        raise InputError(f"algorithm.teacher: {name} is a run. Make a model of it with `judgeloop merge`.")
    teacher = PolicyTokenizer(model)
    own, theirs = policy.vocabulary(), teacher.vocabulary()
    if differing := [token for token, id in own.items() if theirs.get(token) != id]:
        raise InputError(
            f"algorithm.teacher: {name} has another tokenizer than {recipe.model.name}. "
            f"{len(differing):,} of the policy's {len(own):,} tokens have another id there or none, such as "
            f"{min(differing, key=own.__getitem__)!r}. Choose a teacher of the same family, or train on its "
            "answers with the preset sft."
        )
    for dataset in datasets:
        longest = int(dataset.prompt_lengths.max()) + recipe.rollout.max_new_tokens
        if longest > teacher.context_length:
            raise InputError(
                f"algorithm.teacher: the context of {name} holds {teacher.context_length:,} tokens, and a "
                f"sample may reach {longest:,}. Lower data.max_prompt_tokens or rollout.max_new_tokens."
            )
        for image in dataset[int(dataset.image_counts().argmax())].images:
            if not teacher.vision or len(teacher.context_image(image.read()).ids) != len(image.ids):
                raise InputError(
                    f"algorithm.teacher: {name} does not read images as {recipe.model.name} does."
                )
    return teacher
