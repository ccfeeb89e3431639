"""Layers for the tests of dnnpy.torch, and their judge: torch in float64 on the CPU."""

import numpy as np
import pytest
import torch
from checkpoint_harness import random_gptq

from dnnpy.checkpoints import from_gptq, quantize
from dnnpy.torch import Linear
from dnnpy.torch._weights import Weights

OUTPUTS, INPUTS, GROUP = 64, 128, 32
"""Few shapes, as a GPU compiles programs for each."""
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
on_each_device = pytest.mark.parametrize("device", DEVICES)


def random_layer(device, dtype=torch.bfloat16, is_act_order=False):
    """A u4 layer, with its weight and bias in float64."""
    if is_act_order:
        rng = np.random.default_rng(int(torch.randint(1000, ())))
        tensors, weight = random_gptq(rng, rng.permutation(np.arange(INPUTS) // GROUP), OUTPUTS)
        host = from_gptq(**tensors, checkpoint_format="gptq", group_size=GROUP)
    else:
        host = quantize(torch.randn(OUTPUTS, INPUTS).numpy(), "u4", GROUP)
        weight = host.dequantize()
    bias = torch.randint(-64, 64, (OUTPUTS,)) / 16  # Exact in every type.
    layer = Linear(Weights.from_host(host, device), bias, dtype=dtype)
    return layer, torch.tensor(weight).double(), bias.double()


def inputs(device, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, INPUTS, device=device, dtype=dtype)


def assert_product(result, x, weight, bias=0, rounds_weights=False):
    """`result` is `x @ weight.T + bias`. Tensor cores take the weights rounded to `x`'s type."""
    assert (result.dtype, result.device) == (x.dtype, x.device)
    epsilon, x64 = torch.finfo(x.dtype).eps, x.detach().cpu().double()
    expected = x64 @ weight.T + bias
    assert result.shape == expected.shape
    each_term = 2.0**-19 + epsilon * (rounds_weights or x.is_cuda)
    bound = x64.abs() @ weight.abs().T * each_term + expected.abs() * epsilon
    assert ((result.detach().cpu() - expected).abs() <= bound).all()
