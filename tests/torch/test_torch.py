"""dnnpy.torch, judged by torch in float64."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoint_harness import random_gptq, save_folder

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint, from_gptq, quantize

torch = pytest.importorskip("torch")
from dnnpy.torch import Linear, replace_linears  # noqa: E402

nn = torch.nn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_computes(layer, x, weight, bias=None):
    x64, weight = x.double(), torch.as_tensor(weight).double()
    expected = nn.functional.linear(x64, weight, None if bias is None else bias.double())
    result = layer(x)
    assert (result.shape, result.dtype) == (expected.shape, x.dtype)
    epsilon = torch.finfo(x.dtype).eps
    bound = x64.abs() @ weight.abs().T * 2.0**-19 + expected.abs() * epsilon
    assert ((result - expected).abs() <= bound).all()


def mlp():
    return nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Sequential(nn.Linear(16, 64, bias=False)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_any_leading_shape_and_strides(stream, dtype):
    original = nn.Linear(64, 16, dtype=dtype)
    layer = Linear(original.weight, original.bias, stream=stream)
    built = stream.engine.programs_built
    for shape in [(), (1,), (1,), (0,), (2, 0), (2, 3), (40,)]:
        for x in (
            torch.randn(*shape, 64, dtype=dtype),
            torch.randn(*shape, 129, dtype=dtype)[..., 1::2],
        ):
            assert_computes(layer, x, original.weight, original.bias)
    assert stream.engine.programs_built == built


def test_threads_share_a_layer_and_keep_their_results(stream):
    layer = Linear(torch.ones(16, 64), torch.zeros(16), stream=stream)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: layer(torch.full((1, 64), float(n))), range(64)))
    assert [set(y[0].tolist()) for y in results] == [{64.0 * n} for n in range(64)]


def test_act_order_shards_take_their_inputs_as_they_come(stream, rng):
    tensors, weights = random_gptq(rng, rng.permutation(np.arange(256) // 64)[:104])
    quantized = from_gptq(**tensors, checkpoint_format="gptq", group_size=64)
    layer = Linear(quantized, stream=stream)
    for same in (layer, copy.deepcopy(layer)):
        assert_computes(same, torch.randn(2, 3, 104), weights)
    np.testing.assert_array_equal(layer.weight, weights)


@pytest.mark.parametrize("weights", [None, "u4"])
def test_a_replaced_model_runs_saves_and_passes_gradients(stream, weights):
    model = mlp()
    expected = copy.deepcopy(model)
    for original in (expected[0], expected[2][0]) if weights else ():
        rounded = quantize(original.weight.detach().numpy(), weights, 32).dequantize()
        original.weight.data = torch.tensor(rounded)
    assert replace_linears(model, weights, 32, stream=stream) == ["0", "2.0"]
    assert type(model[0]) is type(model[2][0]) is Linear
    x = torch.randn(5, 64, requires_grad=True)
    torch.testing.assert_close(model(x), expected(x))
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x).square().sum(), x) for m in (model, expected))
    )
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    with torch.inference_mode():
        torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), expected(x))


def test_layers_come_from_a_checkpoint(stream, rng, tmp_path):
    tensors, weights = random_gptq(rng, rng.permutation(np.arange(64) // 32))
    tensors["bias"] = rng.random(16, np.float32)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    checkpoint, model = Checkpoint(save_folder(tmp_path, {"0": tensors}, config)), mlp()
    model[0].to("meta")
    last = model[2][0].weight
    replace_linears(model, checkpoint, stream=stream)
    assert_computes(model[0], torch.randn(3, 64), weights, torch.tensor(tensors["bias"]))
    assert_computes(model[2], torch.randn(3, 16), last)
    with pytest.raises(dnn.InvalidArguments, match=r"0: its weight is \[16, 32\]"):
        replace_linears(nn.Sequential(nn.Linear(32, 16)), checkpoint, stream=stream)
    with pytest.raises(dnn.InvalidArguments, match="has layer '0', but the model does not"):
        replace_linears(nn.Sequential(nn.ReLU()), checkpoint, stream=stream)


def test_shared_layers_stay_shared_and_others_are_left(stream):
    shared = nn.Linear(64, 16)
    attention = nn.MultiheadAttention(4, 1)
    model = nn.ModuleDict({"a": shared, "b": shared, "head": nn.Linear(2, 2), "c": attention})
    assert replace_linears(model, skip="he*", stream=stream) == ["a", "b"]
    assert model["a"] is model["b"]


def test_a_failure_replaces_nothing(stream):
    model = mlp()
    hook = model[2][0].register_forward_hook(lambda *_: None)
    with pytest.raises(dnn.InvalidArguments, match=r"2\.0: it has forward hooks"):
        replace_linears(model, stream=stream)
    hook.remove()
    model[2].to("meta")
    with pytest.raises(dnn.InvalidArguments, match=r"2\.0: weight must be .* cpu, but .* meta"):
        replace_linears(model, stream=stream)
    with pytest.raises(dnn.InvalidArguments, match="skip='lm_head' matches"):
        replace_linears(model, skip=["lm_head"], stream=stream)
    with pytest.raises(dnn.InvalidArguments, match="contains layers, not Linear"):
        replace_linears(model[0], stream=stream)
    assert type(model[0]) is nn.Linear


def test_bad_input_is_named(stream):
    layer = Linear(torch.ones(16, 64), torch.zeros(16), stream=stream)
    for call, message in [
        (lambda: layer(torch.ones(2, 32)), r"input is torch.float32 \[2, 32\], .* \[..., 64\]"),
        (lambda: layer(torch.ones(64).half()), "input is torch.float16"),
        (lambda: layer(np.ones(64)), "input must be a torch.Tensor"),
        (lambda: Linear(torch.ones(4), stream=stream), r"weight has shape \[4\]"),
        (lambda: Linear(torch.ones(4, 4).double(), stream=stream), "torch.float64"),
        (lambda: Linear(torch.ones(4, 4), torch.ones(3), stream=stream), "bias"),
    ]:
        with pytest.raises(dnn.InvalidArguments, match=message):
            call()
