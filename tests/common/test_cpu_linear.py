import copy

import pytest
import torch

from judgeloop_common.cpu_linear import speed_up_on_cpu


@pytest.mark.parametrize("shape", [(1, 256), (0, 256), (2, 7, 256)])
def test_outputs_and_gradients_are_those_of_torchs_own_layers(shape):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(256, 300), torch.nn.Linear(300, 256, bias=False), torch.nn.Linear(256, 256)]
    plain = torch.nn.Sequential(*layers)
    plain[:2].requires_grad_(False)
    fast = copy.deepcopy(plain)
    speed_up_on_cpu(fast)
    inputs = torch.randn(*shape, 2)[..., 0].requires_grad_()  # not contiguous
    results = []
    for model in (plain, fast):
        output = model(inputs)
        slopes = torch.autograd.grad(
            output.square().sum() + model[0](inputs).sum(), [inputs, model[2].weight]
        )
        with torch.inference_mode():
            results.append([output, *slopes, model(inputs.detach())])
    torch.testing.assert_close(*results)
