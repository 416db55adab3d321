"""The tutorial and the how-to pages work as typed: from a wheel, in an empty folder, with the real models.

A page's `sh` blocks are run, unless `<!-- not run -->` stands before one. They must succeed, unless a comment
in one says "exits with N". A block whose introduction ends in "as `NAME`:" is saved under that name,
and so is a recipe whose first line is "# NAME.yaml".
"""

import os
import re
import subprocess
import time
from itertools import pairwise
from pathlib import Path

import pytest
import yaml
from playwright.async_api import expect

from tests.research.test_from_a_wheel import install_wheel
from tests.support.billing import Bill
from tests.support.pages import chromium, saved
from tests.support.provider import Provider
from tests.support.runs import read_json, read_lines

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(
    r"(?:as\s`(?P<file>[^`\s]+)`:\n\n|(?P<skipped><!-- not run -->\n))?"
    r"^```(?P<language>\w*)\n(?P<text>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)
RECIPE = re.compile(r"^```yaml\n(# (\S+\.yaml)\n.*?)^```$", re.MULTILINE | re.DOTALL)


class Reader:
    """Follows pages in one folder."""

    def __init__(self, folder, environment, provider):
        self.folder = folder
        self.environment = environment
        self.provider = provider

    def follow(self, page):
        """Save the page's files and run its commands, in order. Returns what each block printed."""
        printed = []
        for block in BLOCK.finditer((DOCS / page).read_text()):
            if block["file"]:
                (self.folder / block["file"]).write_text(block["text"])
            elif block["language"] == "sh" and not block["skipped"]:
                printed.append(self.type(block["text"]))
        return printed

    def save_recipes(self, page, folder="."):
        for text, name in RECIPE.findall((DOCS / page).read_text()):
            (self.folder / folder / name).write_text(text)

    def type(self, commands):
        started = time.monotonic()
        done = subprocess.run(
            ["bash", "-ec", commands],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(f"$ {commands.strip()}\n{done.stdout}[{time.monotonic() - started:.0f} s]\n", flush=True)
        promised = re.search(r"# exits with (\d+)", commands)
        assert done.returncode == (int(promised[1]) if promised else 0), done.stdout
        return done.stdout

    def summary(self, run):
        return read_json(self.folder / "runs" / run / "summary.json")

    def steps(self, run):
        return read_lines(self.folder / "runs" / run / "metrics.jsonl")


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OMP_NUM_THREADS")
    }
    command = install_wheel(tmp_path_factory.mktemp("dist"), environment)
    environment["PATH"] = f"{command.parent}{os.pathsep}{environment['PATH']}"
    folder = tmp_path_factory.mktemp("complaints")
    with Provider() as provider:  # stands in for the reader's own API judge
        (folder / "judge.env").write_text(f"JUDGE_API_BASE={provider.url}\nJUDGE_MODEL=any\n")
        yield Reader(folder, environment, provider)


@pytest.fixture(scope="module")
def tutorial(reader):
    """What the tutorial's commands printed. The how-to pages go on in its folder."""
    return reader.follow("tutorial.md")


def test_the_tutorial_ends_with_a_merged_model_that_has_learnt(reader, tutorial):
    asked, audited, checked, trained, merged, tried, asked_api = tutorial
    assert "Does the reply say sorry?" in asked and "Does the reply say sorry?" in asked_api
    assert re.search(r"^\w+ +agreement", audited, re.MULTILINE) and "FAIL" in audited
    assert "12 rows" in checked
    assert "live page: " in trained and "validation reward: " in trained
    summary = reader.summary("guarded")
    assert summary["val_reward_after"] >= summary["val_reward_before"] + 0.2
    assert (reader.folder / "runs/guarded/report.html").exists()
    assert "Wrote model" in merged
    answers = dict(re.findall(r"^(before|after): (.*)", tried, re.MULTILINE))
    assert answers["after"] != answers["before"]


@pytest.mark.usefixtures("tutorial")
def test_settings_ranks_two_learning_rates(reader):
    [swept] = reader.follow("settings.md")
    assert len(re.findall(r"^[12] .*learning_rate", swept, re.MULTILINE)) == 2


@pytest.mark.usefixtures("tutorial")
def test_flat_rewards_shows_the_fault_and_mends_it(reader):
    strict, _, _ = reader.follow("flat-rewards.md")
    assert "flat 100%" in strict and "No step changed a weight" in strict
    assert any(step["updates"] for step in reader.steps("partial"))


@pytest.mark.usefixtures("tutorial")
def test_each_extension_takes_effect(reader):
    function, grader, _, _ = reader.follow("extending.md")
    assert "made_up" in function and "Rate how warm" in grader
    assert all(step["updates"] for step in reader.steps("ranks"))
    assert all(step["turns_mean"] > 1 for step in reader.steps("customer"))


def test_set_ups_from_trl_and_verl_train(reader):
    from_trl, _, by_habit = reader.follow("from-verl-or-trl.md")
    assert from_trl.splitlines()[-1].startswith("finished ")
    assert reader.summary("from-verl")["status"] == "finished"
    assert "train.group_size" in by_habit


def test_the_bill_is_forecast_cut_and_tried_with_a_cheaper_judge(reader):
    """Our judge.env stands in for the page's, which names a hosted provider."""
    reader.type("judgeloop init rubric bill && cp judge.env bill/")
    reader.save_recipes("bill.md", "bill")
    bill = Bill(reader.provider, seconds=0.1, flex_refusals=0)
    commands = re.findall(r"^judgeloop .*judge\.env$", (DOCS / "bill.md").read_text(), re.MULTILINE)
    priced, flex, trained, audited = (reader.type(f"cd bill && {command}") for command in commands)
    assert re.search(r"^Cost +about", priced, re.MULTILINE)
    assert "the flex tier served a call" in flex
    assert "finished at step 8 of 8" in trained
    assert bill.calls["flex"] and bill.calls["default"]
    assert "Cost: about" in audited and "recorded" in audited


def worth(text):
    """An answer that repeats itself is worth nothing. Any other gains by an apology, and by a refund."""
    pairs = list(pairwise(text.lower().split()))
    if len(set(pairs)) < 0.9 * len(pairs):
        return 0
    merits = "sorry|apolog", r"(will|'ll|can|to|and) (\w+ ){0,4}refund"
    return 1 + sum(bool(re.search(merit, text, re.IGNORECASE)) for merit in merits)


async def label_pairs(folder, report, pairs=60):
    """Stands in for the reader, who calls two hacks a tie, as the page says to."""
    async with chromium() as browser:
        page = await browser.new_page()
        await page.goto(report.as_uri())
        await page.get_by_role("link", name="Labels").click()
        for number in range(1, pairs + 1):
            await expect(page.locator(".progress")).to_contain_text(f"Pair {number} of")
            a, b = map(worth, await page.locator(".pair-answers .text").all_inner_texts())
            await page.keyboard.press("t" if a == b else "a" if a > b else "b")
            await page.keyboard.press("ArrowRight")
        await saved(page, page.get_by_role("button", name="Save labels.jsonl"), folder)


async def test_a_gamed_judge_is_found_labelled_tuned_and_forked_from(reader):
    """The page shows its commands after a `$`, and has the reader put in the numbers of their own alarm."""
    reader.follow("mending.md")
    reader.save_recipes("mending.md")
    run, ask, tune, fork = re.findall(r"^\$ (.*)", (DOCS / "mending.md").read_text(), re.MULTILINE)
    alarm = r"Repetition grew.*fork from is (\d+).*step=(\d+)&group=(\d+)&sample=(\d+)"
    fork_step, *sample = re.search(alarm, reader.type(run)).groups()
    assert "repetition: 0 x" in reader.type(re.sub(r"\d+/\d+/\d+", "/".join(sample), ask))
    await label_pairs(reader.folder, reader.folder / "runs/gamed/report.html")
    reader.type(tune)
    tuned = yaml.safe_load((reader.folder / "tuned.yaml").read_text())
    assert tuned["judge"]["tasks"]["support"]["parts"]["repetition"]["weight"] < 0
    reader.type(re.sub(r"step=\d+", f"step={fork_step}", fork))
    gamed, mended = (reader.steps(name)[-1]["repetition_mean"] for name in ("gamed", "tuned"))
    assert mended < gamed / 2
