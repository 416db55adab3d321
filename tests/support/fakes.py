"""Stand-ins for the three models. The services, the sockets and the coordinator around them are real."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager

import numpy as np
import safetensors.numpy

from judgeloop_common.model.peft_files import Adapter
from judgeloop_common.recipe.base import Listener
from judgeloop_common.service.serving import Server
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_common.v1 import judge_pb2_grpc
from judgeloop_rollout.engines import Sample
from judgeloop_trainer.learner.messages import Deferred, ProbeResult, Update
from tests.support.models import EOS


class Hooks:
    """`before[name]` is awaited with the arguments of each such call, to delay, watch or break it."""

    def __init__(self):
        self.before = {}

    async def hook(self, name, *arguments):
        return await self.before[name](*arguments) if name in self.before else None

    @asynccontextmanager
    async def open(self, *_):
        yield self


class FakeEngine(Hooks):
    """Samples random letters, decided by the seed."""

    context_length = 1024
    float32 = True

    def __init__(self):
        super().__init__()
        self.generated = Counter()
        self.sampled = []
        self.stop_texts = set()
        self.probe_logprob = -1.0

    async def generate(self, request, adapter):
        self.stop_texts.update(request.stop)
        if request.temperature == 0:
            yield Sample(0, [5], [self.probe_logprob])
            return

        async def sample(index, seed):
            await self.hook("sample", seed)
            stream = random.Random(seed)
            tokens = [stream.randrange(67, 93) for _ in range(stream.randrange(5, 12))] + [EOS]
            tokens = tokens[: request.max_new_tokens]
            self.generated[seed] += 1
            logprobs = np.float32([-stream.expovariate(1) for _ in tokens]).tolist()
            self.sampled.append((tokens, logprobs))
            return Sample(index, tokens, logprobs)

        tasks = [asyncio.create_task(sample(*pair)) for pair in enumerate(request.seeds)]
        try:
            for finished in asyncio.as_completed(tasks):
                yield await finished
        finally:
            for task in tasks:
                task.cancel()

    async def load(self, adapter, folder):
        await self.hook("load")

    async def reload(self, folder):
        await self.hook("reload", folder)

    async def unload(self, adapter):
        pass

    async def progress(self):
        return self.generated.total()

    async def died(self):
        await asyncio.Future()


class FakeLearner(Hooks):
    """Its weights are the list of what it has learnt, so a lost or doubled sample shows.

    A write ends behind the learner, so the hooks of writes are told the step whose weights were copied.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.busy = 0, False
        self.weights = []
        self.rounds = []
        self.updates = []
        self._gradient = []

    async def start(self, settings):
        self.weights, self._gradient = [], []
        await self.hook("start")

    async def died(self):
        await asyncio.Future()

    async def accumulate(self, round):
        groups = [prompt_group for micro_batch in round for prompt_group in micro_batch]
        await self.hook("accumulate", groups)
        self.rounds.append(groups)
        self._gradient += [completion for prompt_group in groups for completion in prompt_group.completions]

    async def update(self, denominator, learning_rate):
        await self.hook("update")
        completions, self._gradient = self._gradient, []
        self.updates.append((completions, denominator))
        self.weights.append(
            repr((sorted((c.tokens.tolist(), c.advantage) for c in completions), learning_rate))
        )
        tokens = sum(len(completion.tokens) for completion in completions)
        return Update(
            applied=bool(tokens), loss=0.0, grad_norm=1.0, tokens=tokens, token_means={"logprob_gap": 0}
        )

    async def compute_logprobs(self, round):
        completions = [
            c for micro_batch in round for prompt_group in micro_batch for c in prompt_group.completions
        ]
        return [np.full(len(c.tokens), -len(self.weights), np.float32) for c in completions]

    async def evaluate(self, round):
        await self.hook("evaluate")
        tokens = sum(len(c.tokens) for batch in round for group in batch for c in group.completions)
        return [{"tokens": tokens} | dict.fromkeys(("loss", "teacher_kl"), tokens / (1 + len(self.weights)))]

    async def begin_export(self):
        async def finish():
            await self.hook("export", step)
            return Adapter('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}', weights)

        weights, step = "\n".join(self.weights).encode(), len(self.weights)
        return Deferred(finish)

    async def probe(self, tokens, prefix_lengths):
        return ProbeResult([-1.0] * len(prefix_lengths), float32=True)

    async def begin_save(self, folder):
        return self._begin_write(folder, "save")

    async def begin_write_policy(self, folder):
        (folder / "config.json").write_text("{}")
        safetensors.numpy.save_file({"weight": np.zeros(1)}, folder / "model.safetensors")
        return self._begin_write(folder, "write_policy")

    def _begin_write(self, folder, hook):
        async def finish():
            (folder / "weights.txt").write_text(weights)
            await self.hook(hook, step)

        weights, step = "\n".join(self.weights), len(self.weights)
        return Deferred(finish)

    async def load(self, folder):
        self.weights = (folder / "weights.txt").read_text().splitlines()


def scored(score, cost=0.0):
    return pb.Verdict(status=pb.VERDICT_STATUS_SCORED, score=score, usage=pb.Usage(calls=1, cost=cost))


def failed(failure, cost=0.0):
    return pb.Verdict(
        status=pb.VERDICT_STATUS_FAILED, failure=failure, reason="planted", usage=pb.Usage(calls=1, cost=cost)
    )


class FakeJudge(Hooks, judge_pb2_grpc.JudgeServiceServicer):
    """Scores by a hash of the text, unless the hook `verdict(request, response)` returns a verdict."""

    def __init__(self):
        super().__init__()
        self.task = pb.TaskInfo(name="task", grader_hash="first")
        self.other_tasks = []
        self.requests = []
        self.listings = 0

    async def ListTasks(self, request, context):
        self.listings += 1
        await self.hook("list")
        return pb.ListTasksResponse(tasks=[self.task, *self.other_tasks])

    async def Score(self, request, context):
        self.requests.append(request)
        verdicts = [await self.hook("verdict", request, response) for response in request.responses]
        usual = [scored(random.Random(response.text).random()) for response in request.responses]
        return pb.ScoreResponse(verdicts=[own or other for own, other in zip(verdicts, usual, strict=True)])

    @asynccontextmanager
    async def listening(self, grpc_port=0, announce=None, **listener):
        server = Server(
            "judge", Listener(http_port=0, grpc_port=grpc_port, drain_seconds=0, **listener), pb.DESCRIPTOR
        )
        server.add_servicer(judge_pb2_grpc.add_JudgeServiceServicer_to_server, self)
        async with server.listening(announce) as where:
            await server.set_ready()
            yield where.grpc_address
