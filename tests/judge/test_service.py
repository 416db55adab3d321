"""A real judge process, from outside: its routes, its limits and its clients."""

import asyncio
import io
import json
import pickle
import random
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import PIL.Image
import pytest
from PIL import Image

from judgeloop_client import (
    AsyncJudgeClient,
    InputError,
    JudgeClient,
    UnavailableError,
    trl_reward,
    verl_reward,
    verl_reward_async,
)
from judgeloop_client.judge_rpc import JudgeRpc
from judgeloop_common.images import data_url
from judgeloop_common.v1 import judge_pb2 as pb
from tests.judge.harness import RUBRIC, checklist_output, curl
from tests.support.families import family_tokenizer
from tests.support.provider import Provider, Reply, error
from tests.support.services import scrape, serving, wait_for
from tests.support.strangers import NOBODY, assert_closed_to_another_account, needs_root, status_of

TASKS = {
    "support": RUBRIC,
    "ranked": {"grader": "listwise"},
    "same": {"grader": "equivalence"},
    "long": {"grader": "length", "max_tokens": 10, "ramp_tokens": 10},
    "format": {"grader": "regex", "pattern": "^<think>Add.</think><answer>4</answer>$"},
    "abforge_task1": {"grader": "abforge_task1"},
    "abforge_task2": {"grader": "abforge_task2"},
}


def by_keyword(request):
    for keyword, reply in {
        "BROKEN": "prose",
        "FILTERED": error(400, "Filtered", code="content_filter"),
        "SILENT": Reply(manner="silence"),
        "GOOD": checklist_output("yes", "yes"),
    }.items():
        if keyword in request.text:
            return reply
    return None


def start(folder, provider, **options):
    judge = {"backend": {"url": provider.url, "model": "m"}, "tasks": TASKS, "max_retries": 0, "max_queue": 8}
    (folder / "recipe.yaml").write_text(json.dumps({"judge": judge}))
    return serving("judge", folder, folder / "recipe.yaml", **options)


@pytest.fixture(scope="module")
def provider():
    with Provider(reply=by_keyword) as running:
        yield running


@pytest.fixture(scope="module")
def judge(provider, tmp_path_factory):
    with start(tmp_path_factory.mktemp("judge"), provider) as running:
        yield running
    assert "Traceback" not in running.log.read_text()


def ask(judge, response, **fields):
    return curl(f"{judge.url}/v1/reward", {"task": "support", "response": response} | fields)


def test_three_outcomes(judge):
    (ok, scored), (also_ok, rejected), (down, failed) = [
        ask(judge, r) for r in ("GOOD", "FILTERED", "BROKEN")
    ]
    assert (ok, scored["status"], scored["score"], scored["usage"]["calls"]) == (200, "scored", 1, 1)
    assert (also_ok, rejected["status"], rejected["score"], rejected["reason"]) == (
        200,
        "rejected",
        0,
        "content_filter",
    )
    assert "Filtered" in rejected["rationale"] and scored["usage"].keys() == {
        *pb.Usage.DESCRIPTOR.fields_by_name
    }
    assert (down, failed["status"], failed["failure"]) == (503, "failed", "no_verdict")
    assert "score" not in failed
    metrics = scrape(judge.url)
    assert metrics['judgeloop_judge_verdicts_total{status="failed",task="support"}'] >= 1
    assert metrics['judgeloop_judge_latency_seconds_count{task="support"}'] >= 3


def test_batch_has_a_status_for_each_item(judge):
    items = [{"task": "support", "response": text} for text in ("GOOD", "FILTERED", "BROKEN", 7)]
    status, reply = curl(
        f"{judge.url}/v1/reward/batch", {"items": [*items, {"task": "same", "response": ""}, 1]}
    )
    assert status == 200
    assert [item["status"] for item in reply["results"]] == ["scored", "rejected", "failed", *["invalid"] * 3]
    assert "`reference`" in reply["results"][4]["reason"]


def test_openrlhf(judge, provider):
    prompt = "<|im_start|>user\nHelp!<|im_end|>\n<|im_start|>assistant\n"
    url = f"{judge.url}/openrlhf/reward?task=support"
    one = {"query": [f"<s>{prompt}GOOD one.<|im_end|>\n<|endoftext|>"], "prompts": [prompt], "labels": [None]}
    assert curl(url, one) == (200, {"rewards": 1, "scores": 1, "extra_logs": {}})
    assert ">\nGOOD one.\n</" in provider.requests[-1].text
    assert curl(url, {"query": ["aGOOD", "bFILTERED"], "prompts": ["a", "b"]})[1]["rewards"] == [1, 0]
    assert curl(url, {"query": ["aGOOD", "bBROKEN"], "prompts": ["a", "b"]})[0] == 503
    assert curl(url, {"query": [f"{prompt[25:]}GOOD cut."], "prompts": [prompt]})[1]["rewards"] == 1
    assert ">\nGOOD cut.\n</" in provider.requests[-1].text and "Help!" in provider.requests[-1].text
    assert curl(url, {"query": ["aGOOD"], "prompts": ["z"]})[0] == 422


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 422, "not valid JSON"),
        (b'{"response": "cut', 422, "not valid JSON"),
        (b'{"response": "\xff"}', 422, "not valid JSON"),
        (b'{"reference": ' + b"9" * 5000 + b"}", 422, "not valid JSON"),
        (b"[]", 422, "must be a JSON object"),
        (b"[" * 200_000, 422, "more than 32 levels"),
        (b'{"extra":' * 33 + b"0" + b"}" * 33, 422, "more than 32 levels"),
        ({"response": "x", "extra": {"a": [0] * 200_001}}, 422, "200,000 values"),
        ({"task": "support"}, 422, "`response`: Field required"),
        ({"task": "support", "response": "x", "refrence": 1}, 422, "`refrence`"),
        ({"task": "support", "response": "x" * (2**20 + 1)}, 422, "at most 1048576 characters"),
        ({"task": "other", "response": "x"}, 422, "no task `other`"),
        ({"response": "x"}, 422, "there are several"),
        (b" " * (16 * 2**20 + 1), 413, "16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_request_is_refused_with_its_cause(judge, body, status, cause):
    refused, reply = curl(f"{judge.url}/v1/reward", body)
    assert refused == status and cause in reply["detail"] and len(reply["detail"]) < 300


def test_oversized_body_without_a_length(judge):
    assert curl(f"{judge.url}/v1/reward", b" " * (17 * 2**20), "-H", "Transfer-Encoding: chunked")[0] == 413


def test_odd_but_honest_input_is_scored(judge, provider):
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Help!"}]
    assert ask(judge, "GOOD \ud83d", prompt=messages, extra={"missing": float("nan")})[1]["score"] == 1
    assert "system: Be kind.\n\nuser: Help!" in provider.requests[-1].text
    assert ask(judge, "0", task="same", reference=0)[1]["score"] == 1


def test_full_queue_is_a_429_until_its_callers_leave(judge, provider):
    body = json.dumps({"task": "support", "responses": [f"SILENT {number}" for number in range(8)]}).encode()
    abandoned = provider.abandoned
    with (
        ThreadPoolExecutor() as thread,
        socket.create_connection(("127.0.0.1", int(judge.url.rpartition(":")[2]))) as caller,
    ):
        caller.sendall(
            b"POST /v1/reward/group HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        wait_for(lambda: provider.in_flight == 8)
        assert ask(judge, "GOOD")[0] == 429
        with pytest.raises(UnavailableError, match="queue is full"):
            JudgeClient(judge.url, wait_seconds=0).score("GOOD", task="support")
        patient = thread.submit(JudgeClient(judge.url).score, "GOOD", task="support")
        caller.close()
        assert patient.result().score == 1
    wait_for(lambda: provider.abandoned == abandoned + 8)


def hang_up_on(judge, provider, route, body):
    """Send a request, and leave once the model has been asked."""
    calls, data = provider.calls, json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", int(judge.url.rpartition(":")[2]))) as caller:
        caller.sendall(
            b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (route.encode(), len(data))
        )
        caller.sendall(data)
        wait_for(lambda: provider.calls > calls)
    scrape(judge.url)  # by its answer, the judge has seen the caller leave


@pytest.mark.parametrize("is_done_by_then", [False, True])
def test_a_caller_that_hangs_up_and_asks_again_pays_once(judge, provider, monkeypatch, is_done_by_then):
    """With `fresh`, so that neither the cache nor a merged call can be what answers."""
    body = {"task": "support", "response": "GOOD but slow", "fresh": True}
    calls, abandoned = provider.calls, provider.abandoned
    monkeypatch.setattr(provider, "latency", 0.4)
    hang_up_on(judge, provider, "/v1/reward", body)
    if is_done_by_then:
        wait_for(lambda: not scrape(judge.url)["judgeloop_judge_samples_held"])
    provider.latency = 0
    assert curl(f"{judge.url}/v1/reward", body)[1]["score"] == 1
    assert (provider.calls, provider.abandoned) == (calls + 1, abandoned)
    assert curl(f"{judge.url}/v1/reward", body)[0] == 200 and provider.calls == calls + 2


async def test_grpc(judge, provider):
    client = JudgeRpc(f"{judge.url}/get_reward_task2")
    assert [name for name, task in (await client.list_tasks()).items() if task.needs_group] == ["ranked"]
    request = pb.ScoreRequest(task="support", responses=[{"text": "GOOD"}, {"text": "BROKEN"}])
    scored, failed = await client.score(request)
    assert (scored.score, failed.failure, failed.HasField("score")) == (1, pb.FAILURE_NO_VERDICT, False)
    for wrong in ({"task": "same"}, {"extra_json": "[]"}):
        with pytest.raises(InputError):
            await client.score(pb.ScoreRequest(**{"task": "support", "responses": [{"text": "x"}]} | wrong))
    abandoned = provider.abandoned
    leaving = asyncio.create_task(
        client.score(pb.ScoreRequest(task="support", responses=[{"text": "SILENT"}]))
    )
    await asyncio.to_thread(wait_for, lambda: provider.in_flight)
    leaving.cancel()
    await asyncio.to_thread(wait_for, lambda: provider.abandoned > abandoned)
    await client.close()


async def test_clients(judge, provider, monkeypatch):
    monkeypatch.setenv("REWARD_URL", f"{judge.url}/get_reward")
    verdicts = await AsyncJudgeClient().score_group(["GOOD", "FILTERED", "BROKEN"], task="support")
    assert [(v.status, v.score) for v in verdicts] == [("scored", 1), ("rejected", 0), ("failed", None)]
    assert JudgeClient().score("GOOD", task="support").components == {"criterion_1": 1, "criterion_2": 1}
    with pytest.raises(InputError, match="no task `other`"):
        JudgeClient().score("GOOD", task="other")
    with pytest.raises(InputError, match="not the URL"):
        JudgeClient(judge.grpc_address)


def test_a_client_keeps_a_gateways_prefix_and_scales_a_photo_down(judge, provider):
    with pytest.raises(InputError, match=f"{judge.url}/team is not a judgeloop judge"):
        JudgeClient(f"{judge.url}/team/v1/reward/").score("GOOD", task="support")
    photo = PIL.Image.frombytes("RGB", (2000, 1500), random.Random(0).randbytes(9_000_000))
    assert JudgeClient(judge.url).score("GOOD", task="support", images=[photo]).score == 1
    assert PIL.Image.open(io.BytesIO(provider.requests[-1].images[0])).size == (1672, 1254)


async def test_verl(judge, provider, caplog):
    import numpy

    extra = {"question": "Where is it?", "index": numpy.int64(3), "rubric": numpy.array(["Kind.", "Short."])}
    call = {
        "data_source": "support_v2",
        "ground_truth": None,
        "extra_info": extra,
        "url": judge.url,
        "new": 1,
    }
    assert verl_reward(solution_str="GOOD", **call) == {"score": 1, "rejected": 0}
    assert (
        "Where is it?" in provider.requests[-1].text and "criterion_2: Short." in provider.requests[-1].text
    )
    assert await verl_reward_async(solution_str="FILTERED", **call) == {"score": 0, "rejected": 1}
    with pytest.raises(UnavailableError, match="no score"):
        verl_reward(solution_str="BROKEN", **call)
    assert not caplog.records
    for _ in range(2):
        verl_reward("support_without_prompts", "GOOD", url=judge.url)
    assert caplog.text.count("without the prompt") == 1


def test_trl(judge, provider):
    completions = [[{"role": "assistant", "content": text}] for text in ("GOOD", "BROKEN", "a", "b")]
    prompts = [[{"role": "user", "content": text}] for text in "xxyy"]
    columns = {"task": ["support"] * 2 + ["ranked"] * 2, "completion_ids": [[1], [2], [3], [4]]}
    calls = provider.calls
    rewards = trl_reward(judge.url)(
        prompts=prompts, completions=completions, trainer_state=object(), **columns
    )
    assert rewards[:2] == [1, None] and all(0 <= reward <= 1 for reward in rewards[2:])
    assert provider.calls - calls == 3, "the listwise pair is one call"
    joined = {"reference": [float("nan"), ""], "answer": ["42", "42"]}
    assert trl_reward(judge.url, task="same")(["x", "y"], ["42", "42"], **joined) == [1, 1]
    assert provider.calls - calls == 3, "each is its `answer`, word for word"


def test_trl_passes_on_thinking_and_token_counts(judge):
    assert trl_reward(judge.url, task="long")(["x"] * 2, ["a", "a"], completion_ids=[[1] * 15, [1]]) == [
        0.5,
        0,
    ]
    parsed = [
        [{"role": "assistant", field: "Add.", "content": "<answer>4</answer>"}]
        for field in ("reasoning_content", "thinking")
    ]
    assert trl_reward(judge.url, task="format")(["x"] * 2, parsed) == [1, 1]
    assert curl(f"{judge.url}/v1/reward/group", {"task": "long", "responses": ["a"], "tokens": []})[0] == 422


def test_trl_with_the_tokenizer_reads_what_trl_decoded_away(judge):
    tokenizer = family_tokenizer("mistral")
    ids = tokenizer.encode("[THINK]Add.[/THINK]<answer>4</answer></s>")
    as_trl_decodes = [[{"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}]]
    reward = pickle.loads(pickle.dumps(trl_reward(judge.url, task="format", tokenizer=tokenizer)))
    assert reward(["x"], as_trl_decodes, completion_ids=[ids]) == [1]


@needs_root
def test_another_account_cannot_spend_the_key(judge, provider):
    calls, body = len(provider.requests), json.dumps({"task": "support", "response": "A stranger's."})
    posts = ["/v1/reward/batch", "/v1/reward/group", "/get_reward", "/get_reward_task1", "/openrlhf/reward"]
    assert_closed_to_another_account(judge.url, judge.grpc_address, pb.DESCRIPTOR, ["/v1/tasks"], posts)
    assert status_of(f"{judge.url}/v1/reward", "-d", body, account=NOBODY) == 403
    assert len(provider.requests) == calls
    assert status_of(f"{judge.url}/v1/reward", "-d", body) == 200
    assert len(provider.requests) == calls + 1


def test_token(provider, tmp_path):
    with start(tmp_path, provider, env={"JUDGELOOP_TOKEN": "open-sesame"}) as judge:
        assert curl(f"{judge.url}/get_reward", {})[0] == 401
        with pytest.raises(InputError, match="JUDGELOOP_TOKEN"):
            JudgeClient(judge.url).score("GOOD", task="support")
        assert JudgeClient(judge.url, token="open-sesame").score("GOOD", task="support").score == 1
    assert "open-sesame" not in judge.log.read_text()
    with pytest.raises(UnavailableError):
        JudgeClient(judge.url, wait_seconds=0).score("GOOD")


def test_openapi_describes_every_route(judge):
    with urllib.request.urlopen(f"{judge.url}/openapi.json") as reply:
        paths = json.load(reply)["paths"]
    posts = {path for path, methods in paths.items() if "requestBody" in methods.get("post", {})}
    assert posts == {
        *("/v1/reward", "/v1/reward/batch", "/v1/reward/group", "/openrlhf/reward"),
        *("/get_reward", "/get_reward_task1", "/get_reward_task2"),
    }


@pytest.mark.slow
def test_schemathesis_finds_no_500(tmp_path):
    """With one task, so that generated requests get past the routing and reach a grader and the model."""
    with Provider(record=False) as provider:
        settings = {"backend": {"url": provider.url, "model": "m"}, "tasks": {"abforge_task2": RUBRIC}}
        with serving("judge", tmp_path, f"judge={json.dumps(settings)}") as judge:
            checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
            command = [Path(sys.executable).with_name("schemathesis"), "run", f"{judge.url}/openapi.json"]
            command += ["--checks", checks, "--seed", "0", "--max-examples", "100", "--no-color"]
            run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(run.stdout)
    assert run.returncode == 0 and provider.calls > 50


def test_images_come_in_a_list_in_messages_and_from_the_clients(judge, provider, tmp_path):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "red.png")
    blue.save(tmp_path / "blue.jpg")
    files = [(tmp_path / name).read_bytes() for name in ("red.png", "blue.jpg")]
    first, second = map(data_url, files)
    parts = [
        {"type": "image"},
        {"type": "text", "text": " or "},
        {"type": "image_url", "image_url": {"url": second}},
    ]
    body = {"task": "support", "response": "Red.", "fresh": True, "images": [first]}

    assert curl(f"{judge.url}/v1/reward", body | {"prompt": [{"role": "user", "content": parts}]})[0] == 200
    assert provider.requests[-1].images == files and "[image 1] or [image 2]" in provider.requests[-1].text
    assert curl(f"{judge.url}/v1/reward", body | {"response_images": [second]})[0] == 200
    assert provider.requests[-1].images == files
    JudgeClient(judge.url).score("Red.", task="support", images=[red, tmp_path / "blue.jpg", *files, first])
    assert provider.requests[-1].images == [*files, *files, files[0]]
    for part in ({"type": "image"}, {"type": "image", "image": red}):  # TRL does both
        prompt = [{"role": "user", "content": [part, {"type": "text", "text": str(len(part))}]}]
        trl_reward(judge.url, task="support")([prompt], ["Red."], image=[red])
        assert provider.requests[-1].images == files[:1] and f"1]{len(part)}" in provider.requests[-1].text

    calls = provider.calls
    for image, cause in [
        (f"{provider.url}/red.png", "opens no address or path"),
        (str(tmp_path / "red.png"), "opens no address or path"),
        (first[:-3], "base64 is damaged"),
    ]:
        status, reply = curl(f"{judge.url}/v1/reward", body | {"images": [image]})
        assert status == 422 and cause in reply["detail"]
    assert provider.calls == calls
