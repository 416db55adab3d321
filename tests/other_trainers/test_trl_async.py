"""TRL's asynchronous trainer, which sends its reward functions to a process of their own."""

import itertools
import json
import pickle
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import trustme

from judgeloop_client import InputError, trl_reward
from tests.support.models import tiny_tokenizer
from tests.support.services import serving


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_the_reward_pickles_over_https_with_its_certificate(encoding, tmp_path, monkeypatch):
    pem = trustme.CA().cert_pem.bytes().decode()
    (tmp_path / "ca.pem").write_text(pem, encoding, newline="\r\n")
    monkeypatch.setenv("JUDGELOOP_CA_FILE", str(tmp_path / "ca.pem"))
    pickled = pickle.dumps(trl_reward("https://localhost:1"))
    assert pickle.loads(pickled).__name__ == "judgeloop" and pem.splitlines()[1].encode() in pickled
    (tmp_path / "ca.pem").write_text("No certificate.", encoding)
    with pytest.raises(InputError, match="PEM"):
        trl_reward("https://localhost:1")


@pytest.fixture
def engine():
    """The URL of a stand-in for vLLM, whose completions take turns."""
    tokenizer, texts = tiny_tokenizer(), itertools.cycle(["GOOD", "So-so", "BROKEN"])

    class Completions(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            ids = tokenizer.encode(next(texts) + tokenizer.eos_token)
            choice = {"token_ids": ids, "logprobs": {"token_logprobs": [-1] * len(ids)}}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_async_grpo_trainer_scores_in_its_worker(engine, settings, tiny_model, tmp_path, monkeypatch):
    """Over https. It stops at the samples that the trainer would learn from, since its step needs a GPU."""
    from datasets import Dataset
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer

    for needs_a_gpu in ("get_peak_flops_per_device", "WeightTransferClient"):
        monkeypatch.setattr(f"trl.trainer.async_grpo_trainer.{needs_a_gpu}", lambda *_, **__: None)
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "judge.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("JUDGELOOP_CA_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setattr("urllib.request._opener", None)  # `serving` asks /ready, and must trust it too
    settings["tls"] = dict.fromkeys(["cert", "key"], str(tmp_path / "judge.pem"))
    config = AsyncGRPOConfig(
        output_dir=str(tmp_path),
        vllm_server_base_url=engine,
        num_generations=3,
        max_concurrent_rollouts=3,
        score_centering=False,
        report_to="none",
        use_cpu=True,
        bf16=False,
    )
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": "Help!"}], "task": "support"}])
    tokenizer = tiny_tokenizer()
    with serving("judge", tmp_path, f"judge={json.dumps(settings)}") as judge:
        assert judge.url.startswith("https:")
        monkeypatch.delenv("SSL_CERT_FILE")
        reward = trl_reward(judge.url, tokenizer=tokenizer)
        trainer = AsyncGRPOTrainer(str(tiny_model), reward, config, rows, tokenizer)
        trainer.rollout_worker.start()
        try:
            samples = [trainer.rollout_queue.get(timeout=120) for _ in range(3)]
        finally:
            trainer.rollout_worker.stop()
    advantages = {sample.completion[0]["content"]: sample.advantage for sample in samples}
    assert advantages == pytest.approx({"GOOD": 1, "So-so": -1, "BROKEN": 0})
