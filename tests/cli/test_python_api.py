"""`judgeloop.train`, from a script and from the notebook in the docs."""

import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import judgeloop
from judgeloop.python_api import training
from judgeloop.python_api.functions import write_functions
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe, load_recipe
from tests.support.runs import read_json, read_lines
from tests.support.services import wait_for

ROWS = [{"prompt": f"Question {number}", "data_source": "a/b", "letter": "e"} for number in range(4)]
SCRIPT = """
import dataclasses, pathlib, sys
from judgeloop.python_api.functions import write_functions
from helper import imported

WORDS = {"one", "two", "three", "four"}

@dataclasses.dataclass
class Counter:
    scale: float
    def __call__(self, completions, **kwargs):
        return [self.scale * (text in WORDS or text in {"x", "y", "z"}) for text in completions]

print(write_functions([Counter(SCALE), imported, lambda response: 1], pathlib.Path("."))[0].name)
"""


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    """The recipes that `train` hands to the command, which is not run."""
    given = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training.Run, "open", lambda folder: folder)
    monkeypatch.setattr(
        training, "run_command", lambda words, progress: given.append(load_recipe(Recipe, Path(words[1])))
    )
    return given


def test_only_the_same_call_gets_the_same_folder(recipes, tmp_path):
    def train(rows=ROWS, steps=2, scale=1):
        return judgeloop.train(
            model="a/b",
            data=rows,
            reward=lambda response: scale,
            train={"steps": steps, "learning_rate": 1e-5},
        )

    folders = [train(), train(), train(rows=ROWS[1:]), train(steps=3), train(scale=2)]
    assert folders[0] == folders[1] and len(set(folders)) == 4 and folders[0].parent == tmp_path / "runs"
    [source] = recipes[0].data.train
    assert (read_lines(Path(source.path)), source.task) == (ROWS, "reward")
    assert recipes[0].judge.tasks["reward"].file.parent == folders[0] / "inputs"
    assert recipes[0].train.learning_rate == 1e-5


def test_keywords_change_a_recipe_file(recipes, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "model: {name: a/b}\ndata: {train: rows.jsonl}\njudge: {tasks: {reward: {grader: regex, pattern: a}}}"
    )
    val = [{"path": ROWS, "limit": 2}, "more.jsonl"]
    data = {"val": val, "system_prompt": "Use \\boxed{}. # Always.\n\b"}
    assert judgeloop.train("mine.yaml", data=data, reward="math") == tmp_path / "runs/mine"
    [recipe] = recipes
    assert [(Path(each.path).parent.name, each.limit) for each in recipe.data.val] == [
        ("inputs", 2),
        (tmp_path.name, None),
    ]
    assert (recipe.data.system_prompt, recipe.judge.tasks["reward"].grader) == (data["system_prompt"], "math")


@pytest.mark.parametrize(
    ("keywords", "problem"),
    [
        ({"reward": lambda text, answer: 0}, "needs the argument `text`"),
        ({"reward": [len, 3]}, "by keyword"),
        ({"reward": lambda response, lock=threading.Lock(): 0}, "cannot be sent.*lock"),  # noqa: B008
        ({"reward": lambda response: 0, "reward_weights": [1, 2]}, "as many"),
        ({"model": object()}, "Give a model by its Hub id"),
        ({"data": [{"prompt": "Hi", "when": object()}]}, "data.train cannot be saved"),
        ({"train": {"stepz": 1}}, "`steps`"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(recipes, tmp_path, keywords, problem):
    with pytest.raises(InputError, match=problem):
        judgeloop.train(**{"model": "a/b", "data": ROWS, "reward": "math"} | keywords)
    assert not recipes and not list(tmp_path.iterdir())


def test_functions_have_one_digest_in_any_interpreter_until_they_change(tmp_path):
    def digest(seed, scale=1, helper="1", prefix=""):
        (tmp_path / "helper.py").write_text(f"def imported(response): return {helper}")
        command = [sys.executable, "-B", "-c", prefix + SCRIPT.replace("SCALE", str(scale))]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": str(seed)})

    first = digest(1)
    assert digest(2, prefix="\n\n") == first
    assert len({first, digest(1, scale=2), digest(1, helper="2")}) == 3


def test_a_function_that_holds_a_key_is_not_saved(tmp_path):
    key = "sk-proj-" + "a1B2c3D4" * 5
    with pytest.raises(InputError, match="looks like a key"):
        write_functions([lambda response: len(key)], tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_cached_helper_of_a_notebook_is_copied_with_its_function(tmp_path, monkeypatch):
    cell = "import functools\n@functools.cache\ndef helper(): return 7\ndef reward(response): return helper()"
    exec(cell, notebook := {"__name__": "__main__"})
    monkeypatch.setattr(sys, "path", list(sys.path))
    code, _ = write_functions([notebook["reward"]], tmp_path)
    assert runpy.run_path(str(code))["rewards"][0]("") == 7


def test_importing_the_package_imports_no_library():
    code = "import sys, judgeloop; print(sys.modules.keys() & {'pydantic', 'numpy', 'typer', 'cloudpickle'})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_a_script_trains_on_whole_groups_and_hears_of_a_missing_column(tiny_model, tmp_path, capsys):
    def count(completions, completion_ids, letter, data_source, log_metric, trainer_state, **kwargs):
        assert set(data_source) == {"a/b"} and all(completion_ids)
        log_metric("batch", len(completions))
        log_metric("version", trainer_state.global_step)
        return [text.count(each) for text, each in zip(completions, letter, strict=True)]

    settings = {
        "model": tiny_model,
        "run_dir": tmp_path / "run",
        "reward": count,
        "rollout": {"max_new_tokens": 8},
        "train": {"steps": 2, "prompts_per_step": 2, "group_size": 4, "max_staleness": 0},
    }
    earlier = set(psutil.Process().children(recursive=True))  # other tests' shared services
    with pytest.raises(InputError, match="needs `letter`, which the row lacks"):
        judgeloop.train(data=[{"prompt": "Hi"}, {"prompt": "Ho"}], **settings)
    run = judgeloop.train(data=ROWS, val=ROWS[:2], **settings)
    assert (run.summary["status"], run.weights) == ("finished", tmp_path / "run/adapter")
    assert [step["components"] for step in run.metrics] == [{"batch": 4, "version": n} for n in (0, 1)]
    assert len(run.validation) == 2 and "step 2/2" in capsys.readouterr().out
    assert set(psutil.Process().children(recursive=True)) <= earlier


@pytest.mark.slow
def test_the_notebook_trains_and_an_interrupt_leaves_no_process(tmp_path):
    import nbformat
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError

    def execute(interrupts):
        """Run the notebook in a new kernel. Return its output, and the processes that it had started."""
        notebook = nbformat.read(Path(__file__).parents[2] / "docs/notebook.ipynb", 4)
        client = NotebookClient(notebook, timeout=1500, resources={"metadata": {"path": tmp_path}})
        started = []

        def interrupt(kernel):
            wait_for(lambda: any(map(read_lines, tmp_path.glob("runs/*/metrics.jsonl"))), timeout=900)
            started.extend(kernel.children(recursive=True))
            os.killpg(kernel.pid, 2)  # as Jupyter's button does

        with client.setup_kernel():
            if interrupts:
                kernel = psutil.Process(client.km.provisioner.pid)
                threading.Thread(target=interrupt, args=[kernel], daemon=True).start()
            try:
                for number, cell in enumerate(notebook.cells):
                    client.execute_cell(cell, number)
            except CellExecutionError as error:
                assert interrupts and error.ename == "KeyboardInterrupt"
            left = [each for each in started if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return "".join(output.get("text", "") for output in outputs), started, left

    said, started, left = execute(interrupts=True)
    [run] = tmp_path.glob("runs/*")
    assert "Stopping after a checkpoint" in said and len(started) > 6 and not left
    assert 0 < read_json(run / "summary.json")["step"] < 10

    said, *_ = execute(interrupts=False)
    print(said)
    summary = read_json(run / "summary.json")
    assert list(tmp_path.glob("runs/*")) == [run] and "step  1/10" not in said and "step 10/10" in said
    assert (
        summary["status"] == "finished" and summary["val_reward_after"] > summary["val_reward_before"] + 0.1
    )
