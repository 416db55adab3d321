"""Takes one step of the learner on fake CUDA tensors, which have a shape and a device but no values.

    python -m tests.support.fake_cuda LIBRARY SETTINGS

`build_library` makes the first. The second is a pickle of the learner's settings, a micro-batch and the GPU's
bytes, and the model's folder needs only a config. It prints the peak bytes and the rows, as JSON.
Mixing devices raises, as on a GPU. Values, kernels, NCCL and the reading of weights are not tried.
"""

import ctypes
import importlib.util
import json
import pickle
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch


def build_library(folder):
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    library, libraries = folder / "fake_cuda.so", torch_folder / "lib"
    source = Path(__file__).with_suffix(".cpp")
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder / 'include'}", "-o", library]
    subprocess.run(["g++", *flags, source, *linking], check=True)
    return library


def step(settings, micro_batch, gpu_bytes):
    import torch
    import transformers
    from torch._subclasses import FakeTensorMode
    from transformers.initialization import no_init_weights

    from judgeloop_trainer.learner import policy
    from judgeloop_trainer.learner.learner import Learner
    from tests.support.peak_memory import PeakMemory

    class WithoutValues(PeakMemory):
        """Every number that is read is 1, and every condition is false."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._local_scalar_dense.default:
                return args[0].dtype != torch.bool and 1
            if func is torch.ops.aten.repeat_interleave.Tensor:  # from each completion to its tokens
                kwargs = {"output_size": rows[-1]["targets"]}
            return super().__torch_dispatch__(func, types, args, kwargs)

    def build(name, *, dtype, **_):
        config = transformers.AutoConfig.from_pretrained(name)
        with torch.device("cuda"), no_init_weights():
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
        model.tie_weights()
        return model.eval().requires_grad_(False)

    def convert(root, change, recurse=True):
        """Stands in for the core of `Module.to`, which would swap fake tensors in place and cannot."""
        for module in root.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(change(weight.detach()), weight.requires_grad))
        return root

    memory, rows = WithoutValues("cuda"), []
    answers = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "get_device_capability": lambda *_: (9, 0),
        "current_device": lambda: 0,
        "_lazy_init": lambda: None,
        "set_per_process_memory_fraction": lambda *_: None,
        "mem_get_info": lambda _: (gpu_bytes - memory.now, gpu_bytes),
        "memory_reserved": lambda _: memory.now,
        "memory_allocated": lambda _: memory.now,
    }
    with (
        patch.multiple(torch.cuda, **answers),
        patch.multiple(policy, load_causal_lm=build, unsupported_reason=lambda *_: None),
        patch.object(policy.Policy, "_verify_head"),
        patch.object(torch.nn.Module, "_apply", convert),
        patch.object(FakeTensorMode, "avoid_device_init", True),
        FakeTensorMode(allow_non_fake_inputs=True),
        memory,
    ):
        learner = Learner(settings)
        logprobs = learner.policy.logprobs

        def noting(row, **options):
            rows.append(
                {
                    "tokens": row.input_ids.numel(),
                    "targets": len(row.targets),
                    "checkpointing": row.checkpointing,
                }
            )
            return logprobs(row, **options)

        learner.policy.logprobs = noting
        # As from the second step on, the optimizer's moments are there during the pass.
        moments = [torch.empty(2, *each.shape, device="cuda") for each in learner.parameters.values()]
        resident = memory.now
        learner.accumulate(micro_batch)
        del moments
        assert learner.update(1, 1e-5).applied
    attention = learner.policy.attention.__name__
    return {"peak": memory.peak, "resident": resident, "rows": rows, "attention": attention}


if __name__ == "__main__":
    ctypes.CDLL(sys.argv[1])  # before torch, which looks for CUDA only once
    sys.modules["bitsandbytes"] = None  # PEFT would import it, and it would look for the real CUDA
    print(json.dumps(step(*pickle.loads(Path(sys.argv[2]).read_bytes()))))
