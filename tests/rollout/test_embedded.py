import asyncio
import json
import shutil
from collections import Counter
from contextlib import asynccontextmanager

import pytest
import torch

from judgeloop_common.errors import InputError
from judgeloop_common.model.nucleus import outside_nucleus
from judgeloop_common.recipe.model import ModelConfig
from judgeloop_rollout.engine_queue import EngineQueue
from judgeloop_rollout.engines import GroupRequest
from judgeloop_rollout.engines.embedded.engine import EmbeddedEngine
from judgeloop_rollout.engines.embedded.group import draw_tokens
from judgeloop_rollout.policies.adapters import AdapterPolicies
from tests.support.models import (
    VOCAB_SIZE,
    save_random_adapter,
    save_tiny_model,
    save_tiny_vision_model,
    tiny_tokenizer,
)
from tests.support.reference import load_reference, reference_logprobs

STOPS = frozenset(range(0, VOCAB_SIZE, 12))


@asynccontextmanager
async def running(model):
    engine = EmbeddedEngine(ModelConfig(name=str(model), device="cpu"))
    async with engine.running():
        yield engine


async def generate(engine, prompt, adapter=None, samples=5):
    request = GroupRequest(prompt, list(range(samples)), 30, 1.0, 1.0, STOPS)
    return [sample async for sample in engine.generate(request, adapter)]


@pytest.mark.parametrize(
    "architecture", ["llama", "qwen2", "qwen3", "qwen3_moe", "gpt_oss", "qwen3_5_text", "qwen2_moe"]
)
async def test_groups_with_different_adapters_in_one_batch_match_transformers(architecture, tmp_path, caplog):
    model = save_tiny_model(tmp_path / "model", architecture)
    adapter = save_random_adapter(model, tmp_path / "adapter", layers=["q_proj", "v_proj"])
    groups = [(list(range(3, 40)), None), ([7], "a"), (list(range(50, 70)), "a"), ([9, 8], None)]
    async with running(model) as engine:
        await engine.load("a", adapter)
        results = await asyncio.gather(*(generate(engine, *group) for group in groups))
    assert ("cannot share" in caplog.text) == (architecture == "qwen2_moe")
    for (prompt, name), samples in zip(groups, results, strict=True):
        reference = load_reference(model, adapter if name else None)
        expected = reference_logprobs(reference, prompt, [sample.token_ids for sample in samples])
        for sample, logprobs in zip(samples, expected, strict=True):
            assert sample.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


async def test_prompts_are_read_once_groups_share_passes_and_ended_samples_leave(tiny_model):
    passes = []
    async with running(tiny_model) as engine:
        embeddings = engine.model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
        first, second = await asyncio.gather(generate(engine, [5] * 100), generate(engine, [6] * 50))
    lengths = [len(sample.token_ids) for sample in first + second]
    assert len(set(lengths)) > 2
    assert passes == [150, *(sum(length > step for length in lengths) for step in range(1, max(lengths)))]


async def test_the_models_generation_config_does_not_change_sampling(tiny_model, tmp_path):
    opinionated = save_tiny_model(tmp_path)
    (opinionated / "generation_config.json").write_text(
        '{"do_sample": true, "top_k": 2, "repetition_penalty": 1.5}'
    )
    async with running(tiny_model) as plain, running(opinionated) as other:
        assert await generate(plain, [5, 6]) == await generate(other, [5, 6])


async def test_an_adapter_for_other_layers_is_refused(tiny_model, tmp_path):
    adapter = save_random_adapter(save_tiny_model(tmp_path / "m", num_hidden_layers=3), tmp_path / "adapter")
    async with running(tiny_model) as engine:
        with pytest.raises(InputError, match=r"does not fit.*layers\.2"):
            await engine.load("a", adapter)


async def test_a_group_in_flight_goes_on_under_new_weights_whose_folder_may_then_go(tmp_path):
    # Wide enough for oneDNN's layout, with tied embeddings, and experts that the checkpoint stores apart.
    shape = {"hidden_size": 256, "tie_word_embeddings": True}
    old = save_tiny_model(tmp_path / "old", "qwen3_moe", **shape)
    new = save_tiny_model(tmp_path / "new", "qwen3_moe", initializer_range=0.05, **shape)
    async with running(old) as engine:
        request = GroupRequest([5, 6], [0], 20, 1.0, 1.0, frozenset())
        undisturbed = await anext(engine.generate(request, None))
        growing = engine.generate(request, None, every_token=True)
        await anext(growing)
        await engine.reload(shutil.copytree(new, tmp_path / "staged"))
        (tmp_path / "staged/model.safetensors").write_bytes(b"")  # unlike deleting, this ends a mapping
        *_, sample = [sample async for sample in growing]
        assert len(sample.token_ids) == 20
        assert sample.logprobs[0] == undisturbed.logprobs[0]
        assert sample.logprobs[-1] != undisturbed.logprobs[-1]
        samples = await generate(engine, [5, 6])
    expected = reference_logprobs(load_reference(new), [5, 6], [sample.token_ids for sample in samples])
    for sample, logprobs in zip(samples, expected, strict=True):
        assert sample.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


async def test_weights_that_do_not_fit_are_refused_and_the_old_ones_stay(tiny_model, tmp_path):
    torn = save_tiny_model(tmp_path / "torn") / "model.safetensors"
    torn.write_bytes(torn.read_bytes()[:-100])
    others = {"initializer_range": 0.05}
    folders = {
        r"starting at model\.layers\.1": save_tiny_model(tmp_path / "less", num_hidden_layers=1, **others),
        r"starting at model\.layers\.2": save_tiny_model(tmp_path / "more", num_hidden_layers=3, **others),
        r"starting at .*down_proj": save_tiny_model(tmp_path / "wider", intermediate_size=96, **others),
        "Cannot read the weights": torn.parent,
        "no config.json": tmp_path / "gone",
    }
    async with running(tiny_model) as engine:
        before = await generate(engine, [5, 6])
        for message, folder in folders.items():
            with pytest.raises(InputError, match=message):
                await engine.reload(folder)
        assert await generate(engine, [5, 6]) == before


async def test_chat_takes_the_processors_template_if_the_recipes_tokenizer_has_none(tmp_path):
    """The trainer does so too, and the two must render a prompt alike."""
    tiny_tokenizer(chat_template=None).save_pretrained(tmp_path / "tokenizer")
    model = save_tiny_vision_model(tmp_path / "model")
    engine = EmbeddedEngine(ModelConfig(name=str(model), tokenizer=str(tmp_path / "tokenizer"), device="cpu"))
    messages = [{"role": "user", "content": "Hello"}]
    asked = {"model": "policy", "messages": messages, "max_tokens": 1}
    async with engine.running():
        _, body = [chunk async for chunk in engine.openai("chat/completions", asked, None)]
    expected = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert json.loads(body)["usage"]["prompt_tokens"] == len(expected)


def test_tokens_are_drawn_in_proportion_within_the_nucleus():
    logits = torch.tensor([[0.05, 0.5, 0.15, 0.3]]).log()
    tokens, logprobs = draw_tokens(logits, [(i + 0.5) / 80 for i in range(80)], temperature=1, top_p=0.7)
    assert Counter(tokens) == {1: 50, 3: 30}
    assert torch.tensor(logprobs).exp().unique().tolist() == pytest.approx([0.375, 0.625])


def test_the_nucleus_is_exact_for_peaked_and_for_flat_rows():
    torch.manual_seed(0)
    probs = (torch.randn(4, 5000, dtype=torch.float64) * torch.tensor([[0.1], [8], [1], [4]])).softmax(-1)
    ordered, order = probs.sort(descending=True)
    expected = torch.zeros(4, 5000, dtype=torch.bool).scatter(-1, order, ordered.cumsum(-1) - ordered >= 0.95)
    assert torch.equal(outside_nucleus(probs, 0.95), expected)


async def test_groups_enter_in_order_as_samples_end():
    queue, entered = EngineQueue(8, lambda: None), []

    async def group(name, samples):
        async with queue.admit(samples):
            entered.append(name)
            await asyncio.Future()

    async with queue.admit(6) as release_one:
        waiting = [asyncio.create_task(group(*details)) for details in (("large", 4), ("small", 1))]
        for expected in ([], [], ["large"], ["large", "small"]):
            for _ in range(10):  # turns of the event loop, in which every task that can go on does
                await asyncio.sleep(0)
            assert entered == expected
            release_one()
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    assert (queue.running, queue.waiting) == (0, 0)


async def test_a_starting_adapter_that_is_missing_or_does_not_fit_is_refused(adapters, tmp_path):
    with pytest.raises(InputError, match=r"model\.adapter: .* is not a PEFT adapter"):
        AdapterPolicies(tmp_path, tmp_path / "gone")
    async with running(save_tiny_model(tmp_path / "wide", hidden_size=96)) as engine:
        with pytest.raises(InputError, match="does not fit"):
            await AdapterPolicies(tmp_path, adapters[0]).attach(engine)
