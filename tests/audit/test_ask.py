import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from judgeloop_common.errors import JudgeloopError
from judgeloop_store.run.reader import RunReader
from judgeloop_store.run.rollout_log import RolloutLog
from tests.judge.harness import checklist_output
from tests.support.planted import PlantedJudge, fenced


@pytest.fixture
def ask(app, service):
    def run(*arguments, stdin=None):
        result = CliRunner().invoke(app, ["ask", str(service.recipe), *map(str, arguments)], input=stdin)
        if result.exception and not isinstance(result.exception, JudgeloopError):
            raise result.exception
        return result.stdout, result.exception

    return run


def test_it_shows_what_was_sent_the_reply_and_the_arithmetic(ask, service):
    service.provider.reply = lambda _: checklist_output("yes", "no", "no")
    Path("rows.csv").write_text("prompt\nFirst?\nSecond?\n")
    for _ in range(2):  # the second time too, which the cache could have served
        text, error = ask("x=4 \x1b[2J", "data.train=rows.csv", "--row", 2, "--task", "checklist")
    assert (error, service.provider.calls) == (None, 2)
    for line in "\n".join(service.provider.requests[0].messages).splitlines():
        assert line.replace("\x1b", "\\x1b") in text
    assert "Second?" in text and '"holds": "yes"' in text and "Score of `checklist`: 0.5" in text
    assert "1 x 1 = 1: 'It has fact4.'" in text and "1 of 2 points = 0.5" in text


def test_each_rule_says_what_it_found(ask):
    text, _ = ask("no no no", "--prompt", "Well?", "--task", "rules")
    assert "3 of 4 needed matches of `no+`" in text and "3 tokens, and 2 are free" in text
    assert "50% of its word 2-grams repeat an earlier one" in text


def test_a_malformed_reply_is_shown_whole_and_is_no_score(ask, service):
    service.provider.reply = lambda _: "Hmm. " * 100 + "Four."
    text, error = ask("-", "--prompt", "Why?", "--task", "alone", stdin="Because.")
    assert fenced(service.provider.requests[0]) == ["Because."]
    assert "Hmm. Four." in text and "Score" not in text and "it is not JSON" in str(error)


def test_a_grader_that_compares_needs_another_answer(ask, service):
    service.provider.reply = PlantedJudge()
    assert "--versus" in str(ask("fact1", "--prompt", "Why?", "--task", "together")[1])
    text, _ = ask("Nothing.", "--prompt", "Why?", "--task", "together", "--versus", "fact1 fact2 fact3")
    assert "Score of `together`: 0\n" in text and service.provider.calls == 1


def test_a_logged_sample_is_asked_as_training_asked(ask, service):
    run = Path(__file__).parents[1] / "released/177173f/run"
    group = next(iter(RolloutLog.read(RunReader(run).log_path("train", 1)).groups.values()))
    text, error = ask("--run", run, "--sample", f"1/{group.id}/1", "--task", "alone")
    assert error is None and fenced(service.provider.requests[0]) == [group.samples[1].text.strip()]
    assert f"The run recorded {group.samples[1].judge_score:.4g}." in text
    for place, message in [
        ("99/0/0", "no samples of step 99"),
        ("1/77/0", "no group 77"),
        (f"1/{group.id}/50", "no sample 50"),
    ]:
        assert message in str(ask("--run", run, "--sample", place, "--task", "alone")[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give the answer"),
        (["Hi."], "--prompt"),
        (["Hi.", "--prompt", "Why?"], "No task is named"),
        (["Hi.", "data.train=rows.csv", "--row", "2"], "fewer than 2 rows"),
        (["Hi.", "--sample", "1/0/0"], "its own row and answer"),
        (["caf\udce9", "--prompt", "Why?", "--task", "alone"], "not UTF-8"),
        (["--sample", "one"], "STEP/GROUP/SAMPLE"),
    ],
)
def test_bad_input_is_refused_before_any_call(ask, service, arguments, message):
    Path("rows.csv").write_text("prompt\nFirst?\n")
    assert re.search(message, str(ask(*arguments)[1])) and not service.provider.calls
