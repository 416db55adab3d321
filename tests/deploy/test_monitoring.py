"""The alert rules and the dashboard, against a real Prometheus."""

import json
import re
import time

import pytest
import yaml

from tests.deploy.namespace import ROOT, run
from tests.support.provider import Provider
from tests.support.runs import write_recipe
from tests.support.services import wait_for

MONITORING = ROOT / "deploy/monitoring"
PANELS = json.loads((MONITORING / "grafana/dashboard.json").read_text())["panels"]
[RULES] = [group["rules"] for group in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]]
GPU_ONLY = "judgeloop_gpu_"

GRADER = """
from rapidfuzz import fuzz

def score(response):
    return fuzz.ratio(response, "a kind answer") / 100
"""


def test_every_alert_has_a_case_that_raises_it_and_a_line_in_the_docs():
    cases = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    raised = {test["alertname"] for case in cases for test in case["alert_rule_test"] if test["exp_alerts"]}
    documented = set(re.findall(r"`(Judgeloop\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert {rule["alert"] for rule in RULES} == raised == documented


@pytest.mark.deploy
def test_promtool_passes_the_configuration_and_the_rules_tests():
    run("promtool", "check", "config", MONITORING / "prometheus.yml")
    run("promtool", "test", "rules", MONITORING / "alerts.test.yml")


@pytest.mark.deploy
def test_prometheus_sees_a_users_run_with_a_judge_for_each_task(compose, engine, folder):
    (folder / "grader.py").write_text(GRADER)
    tasks = {
        "asked": {"grader": "rubric", "criteria": [{"text": "It apologises."}]},
        "own": {"grader": "python", "file": "grader.py", "function": "score"},
    }
    write_recipe(
        folder,
        "./model",
        data={"train": [{"path": "train.jsonl", "task": task} for task in tasks], "val": None},
        judge={"tasks": tasks, "backend": {"prices": {"input": 1, "output": 4}}},
        train={"steps": 100_000, "learning_rate": 1e-4, "max_cost": 100},
    )
    with engine.network.entered(), Provider(latency=0.2, key="key", record=False) as azure:
        compose.configure(
            COMPOSE_FILE="compose.yaml:docker/compose.tasks.yaml",
            COMPOSE_PROFILES="monitoring",
            JUDGELOOP_FOLDER=folder,
            JUDGELOOP_RECIPE="recipe.yaml",
            JUDGELOOP_PACKAGES="rapidfuzz",
            JUDGELOOP_JUDGE_IMAGE="judge",
            JUDGELOOP_TASK_1="asked",
            JUDGELOOP_TASK_2="own",
            AZURE_OPENAI_ENDPOINT=engine.expose(azure.root),
            AZURE_OPENAI_MODEL="my-deployment",
            AZURE_OPENAI_API_KEY="key",
        )
        compose.up("trainer", "prometheus")
        check = ["check", "recipe.yaml", "run_dir=/runs/next", "judge.url=judge:7010"]
        assert "Judge" in compose("run", "--rm", "--no-deps", "-T", "trainer", *check).stdout
        compose.wait_for_step(4)

        def query(expression):
            expression = expression.replace("$run", "compose").replace("$window", "5m")
            status, body = compose.curl(9090, "/api/v1/query", "--data-urlencode", f"query={expression}")
            assert status == 200, body
            return [each for each in json.loads(body)["data"]["result"] if each["value"][1] != "NaN"]

        time.sleep(15)  # a rate needs two scrapes
        wait_for(lambda: len(query("up == 1")) == 4)
        served = query("judgeloop_judge_verdicts_total{status='scored'} > 0")
        assert len({each["metric"]["instance"] for each in served}) == len(served) == 2

        queries = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
        assert [each for each in queries if not query(each)] == [each for each in queries if GPU_ONLY in each]
        watched = {name for rule in RULES for name in re.findall(r"judgeloop_\w+", rule["expr"])}
        assert [name for name in watched if not query(f"{name}{{run='$run'}}") and GPU_ONLY not in name] == []
        [loaded] = json.loads(compose.curl(9090, "/api/v1/rules")[1])["data"]["groups"]
        assert [rule["health"] for rule in loaded["rules"]] == ["ok"] * len(RULES)

        for port in (6010, 6011, 6020, 6030):
            run("promtool", "check", "metrics", input=compose.curl(port, "/metrics")[1])
