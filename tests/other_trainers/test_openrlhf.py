"""OpenRLHF's queries, in which the prompt is cut, has its images expanded or is spelt another way."""

import asyncio
import importlib
import subprocess
import sys
import unicodedata
from types import ModuleType, SimpleNamespace

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from judgeloop_judge.http.openrlhf_query import response_in
from tests.support.models import draw_image, save_tiny_vision_model

CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
QWEN_IMAGE = "<|vision_start|>{}<|vision_end|>"
GEMMA = "<bos><start_of_turn>user\n{}Why?<end_of_turn>\n<start_of_turn>model\n"
TILE = "<fake_token_around_image><row_1_col_1><image><image>\n<fake_token_around_image><global-img><image>"
DIALOGUE = CHATML.format("One.") + "Yes.<|im_end|>\n" + CHATML.format("Two.")


@pytest.mark.parametrize(
    ("prompt", "decoded"),
    [
        (CHATML.format("Help!"), CHATML.format("Help!")[25:]),
        (CHATML.format("Help!"), "<s>" + CHATML.format("Help!")),
        (CHATML.format("为什么"), "\ufffd\ufffd" + CHATML.format("为什么").partition("为")[2]),
        (DIALOGUE, DIALOGUE[5:]),
        (DIALOGUE, "<|im_start|>assistant\n"),
        (CHATML.format(unicodedata.normalize("NFD", "Café 한")), CHATML.format("Café 한")),
        ("<s>[INST]Help![/INST]", "<s> [INST] Help! [/INST]"),
        (
            CHATML.format(QWEN_IMAGE.format("<|image_pad|>") * 2),
            CHATML.format(QWEN_IMAGE.format("<|image_pad|>" * 300) * 2),
        ),
        (
            GEMMA.format("<start_of_image>"),
            GEMMA.format("\n\n<start_of_image>" + "<image_soft_token>" * 256 + "<end_of_image>\n\n"),
        ),
        (GEMMA.format("<|image|>"), GEMMA.format("<|image>" + "<|image|>" * 9 + "<image|>")),
        ("User:<image>Why?\nAssistant:", f"User:{TILE}Why?\nAssistant:"),
        ("[INST][IMG]Why?[/INST]", "[INST][IMG][IMG][IMG_BREAK][IMG][IMG][IMG_END]Why?[/INST]"),
    ],
    ids=range(12),
)
def test_the_response_is_all_that_follows_the_prompt(prompt, decoded):
    for response in ("It is 42.", "", " Spaced.\n", f"A turn of its own:{prompt[-30:]}42"):
        assert response_in(decoded + response, prompt) == response


def test_a_prompt_that_ends_in_an_image_and_one_that_is_not_there():
    assert response_in("Why?<image><image><image>Because.", "Why? <image>") == "Because."
    assert response_in("Why?<image><image><image>Because.", "Why?<image>") == "Because."
    assert response_in("Another prompt.\nIt is 42.", CHATML.format("Help!")) is None


@given(st.text("ab é\n<>"), st.text("ab é\n<>"), st.data())
def test_any_cut(question, response, data):
    prompt = CHATML.format(question)
    assert response_in(prompt[data.draw(st.integers(0, len(prompt) - 10)) :] + response, prompt) == response


@pytest.fixture
def agent(tmp_path, monkeypatch):
    """OpenRLHF's own module, without the `__init__` beside it, which imports all that it trains with."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*install, "openrlhf==0.11.2"], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    utils = ModuleType("openrlhf.utils")
    utils.__path__ = [str(tmp_path / "site/openrlhf/utils")]
    monkeypatch.setitem(sys.modules, "openrlhf.utils", utils)
    return importlib.import_module("openrlhf.utils.agent")


@pytest.mark.slow
async def test_openrlhfs_own_executor_gets_its_rewards(agent, judge, provider, tmp_path, monkeypatch):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(save_tiny_vision_model(tmp_path / "model", "idefics3"))
    executor = agent.SingleTurnAgentExecutor(f"{judge.url}/openrlhf/reward?task=support")

    async def reward(question, response, max_length=4096, images=None):
        async def generate(*_, **__):
            ids = processor.tokenizer.encode(f"{response}<|im_end|>")
            return SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids, finish_reason="stop")])

        sampling, engine = SimpleNamespace(max_tokens=20, logprobs=None), SimpleNamespace(generate=generate)
        prompt = CHATML.format(question)
        output = await executor.execute(prompt, "", sampling, max_length, processor, engine, images)
        assert f">\n{response}\n</" in provider.requests[-1].text
        return output["reward"]

    assert await reward("Help!", "GOOD") == 1
    for max_length in (60, 61, 62):  # each byte of a character
        assert await reward("为什么" * 50, f"GOOD {max_length}", max_length) == 1
    assert await reward("<image>Or <image>?", "So-so", images=[draw_image(), draw_image("blue")]) == 1 / 3
    assert "judged without them" in await asyncio.to_thread(judge.log.read_text)

    timeout = aiohttp.ClientTimeout(total=2)  # in place of its 180 s
    monkeypatch.setattr(aiohttp, "ClientTimeout", lambda total: timeout)
    provider.latency, calls = 7, provider.calls
    assert await reward("Help!", "GOOD and slow") == 1
    assert (provider.calls, provider.abandoned) == (calls + 1, 0)
