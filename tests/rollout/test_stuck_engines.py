"""Engines that go on sampling from an old policy, within the rounding of 16 bits."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.model import ModelConfig
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_rollout.engines import Sample
from judgeloop_rollout.engines.vllm.client import RefusedError
from judgeloop_rollout.engines.vllm.launch import _require_whole_adapter
from judgeloop_rollout.engines.vllm.reload_check import ReloadCheck
from judgeloop_rollout.probe import Prober


async def versions_accepted(seed, follows, engine_noise):
    """Each version moves logprobs by 0.01 more, and rounding by 0.03 on average."""

    async def generate(request, adapter):
        assert request.urgent
        yield Sample(0, [5], [found[len(request.prompt_ids) - 1]])

    rng, prober = np.random.default_rng(seed), Prober()
    engine = SimpleNamespace(context_length=99, float32=False, generate=generate)
    direction = rng.choice([-1, 1], 12)
    for version in range(30):
        true = -2 + 0.01 * version * direction
        found = (true if follows else -2) + rng.normal(0, engine_noise, 12)
        learnt = true + rng.normal(0, 0.03, 12)
        probe = pb.Probe(token_ids=range(12), prefix_lengths=range(1, 13), top_logprobs=learnt)
        try:
            await prober.require_agreement(engine, probe, "adapter")
        except InputError as error:
            return version, str(error)
    return 30, ""


async def test_an_engine_that_stands_still_is_refused_before_rounding_would_show_it():
    for seed in range(5):
        assert await versions_accepted(seed, follows=True, engine_noise=0.03) == (30, "")
        accepted, why = await versions_accepted(seed, follows=False, engine_noise=0.003)
        assert accepted < 10 and "does not apply new policies" in why


async def test_a_reload_must_change_a_checksum_once_the_files_have_changed(tmp_path):
    async def post(route, body, timeout):
        asked.append(route)
        return json.dumps({"checksums": {"weight": held}})

    async def reload(value, takes_effect=True):
        nonlocal held
        save_file({"weight": np.full(8, value, np.float16)}, tmp_path / "model.safetensors")
        async with check.watching(tmp_path):
            held = value if takes_effect else held

    check, asked, held = ReloadCheck(SimpleNamespace(post=post)), [], 1
    await reload(1)
    await reload(1)
    assert asked == []
    with pytest.raises(RefusedError, match="none of its weights changed"):
        await reload(1.001, takes_effect=False)
    await reload(2)
    await reload(3)
    assert len(asked) == 4


@pytest.mark.parametrize("settings", [{"kv_lora_rank": 512}, {"text_config": {"attention_k_eq_v": True}}])
async def test_a_vllm_that_would_apply_half_an_adapter_is_refused(settings):
    async def require(version, config=settings, **lora):
        async def get(route):
            return json.dumps({"version": version})

        await _require_whole_adapter(SimpleNamespace(get=get), ModelConfig(name="a/b", lora=lora), config)

    with pytest.raises(InputError, match=r"Use vLLM 0\.36"):
        await require("0.32.0+cpu")
    await require("0.36.0rc1")
    await require("0.32.0", target_modules=["q_proj"])
    await require("0.32.0", {"attention_k_eq_v": False})
