"""The user's own files that a launch carries along."""

from judgeloop_common.files import files_at
from judgeloop_common.local_imports import Imports, follow_imports
from judgeloop_common.recipe import JudgeRecipe
from judgeloop_common.recipe.tasks import leaves


def find_user_code(recipe: JudgeRecipe) -> Imports:
    """The recipe's Python graders and environments with what they import, and its `launch_files`."""
    graders = [grader for task in recipe.judge.tasks.values() for grader, _ in leaves(task)]
    found = Imports({file for path in recipe.launch_files for file in files_at(path)})
    for section in (*graders, *recipe.environments.values()):
        if file := getattr(section, "file", None):
            imports = follow_imports(file)
            found.files |= imports.files
            found.libraries = imports.libraries | found.libraries
    return found
