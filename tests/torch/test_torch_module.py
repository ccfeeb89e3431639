"""The layer as a module, on each device."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import ptxas
import pytest
import torch
from torch import nn
from torch_harness import (
    GROUP,
    INPUTS,
    OUTPUTS,
    assert_product,
    inputs,
    on_each_device,
    random_layer,
)

import dnnpy as dnn
from dnnpy._runtime.engine import backend_of
from dnnpy.checkpoints import QuantizedWeights, quantize
from dnnpy.torch import Linear, _places, replace_linears, warm_up
from dnnpy.torch._layout import parse, preferred
from dnnpy.torch._packing import repack
from dnnpy.torch._quantize import quantize as quantize_with_torch


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rounded(weight):
    host = quantize(weight.detach().float().cpu().numpy(), "u4", GROUP)
    return torch.tensor(host.dequantize()).double()


@on_each_device
@pytest.mark.parametrize("dtype", ["u4", "s4", "u8", "s8"])
@pytest.mark.parametrize("group_size", [32, 48, None])
def test_quantizing_on_the_device_gives_the_hosts_values(device, dtype, group_size):
    weight = torch.randn(300, 128) * 10.0 ** torch.randint(-9, 4, (300, 1))
    weight[0], weight[1], weight[2], weight[3:99] = 0, 1.5, -3, weight[3:99].bfloat16()
    expected = quantize(weight.numpy(), dtype, group_size)
    ours = quantize_with_torch(weight.to(device).T.contiguous().T, dtype, group_size)
    arrays = [a for a in (expected.values, expected.scales, expected.zero_points) if a is not None]
    assert ours.group_size == expected.group_size
    for tensor, array in zip(ours.tensors.values(), arrays, strict=True):
        np.testing.assert_array_equal(tensor.cpu().double(), array.astype(np.float64))


def test_weights_that_no_scale_fits_are_named():
    for value in (float("nan"), float("inf"), 1e9):
        model = nn.Sequential(nn.Linear(INPUTS, OUTPUTS))
        model[0].weight.data[3, 5] = value
        with pytest.raises(dnn.InvalidArguments, match="0: weights must be finite and within"):
            replace_linears(model, "u4")


@on_each_device
def test_any_rows_strides_and_alignment(device):
    layer, weight, bias = random_layer(device)
    wide = torch.randn(3, 2 * INPUTS + 1, device=device).bfloat16()
    odd = wide[:, 1::2], wide[0, 1 : INPUTS + 1], torch._neg_view(inputs(device, 3))
    for x in (*(inputs(device, *shape) for shape in [(), (0,), (2, 0), (3, 1), (300,)]), *odd):
        assert_product(layer(x), x, weight, bias)


@on_each_device
def test_it_holds_no_floats_even_after_they_were_used(device):
    layer, weight, _ = random_layer(device)
    assert torch.equal(layer.weight.cpu(), weight.bfloat16())
    layer(inputs(device, 3).requires_grad_()).sum().backward()
    held = [*layer.buffers(), *(v for v in vars(layer).values() if torch.is_tensor(v))]
    assert {tensor.device.type for tensor in held} == {device}
    assert sum(tensor.nbytes for tensor in held) < 0.7 * OUTPUTS * INPUTS


@on_each_device
def test_conversions_keep_the_values(device):
    layer, weight, bias = random_layer("cpu", torch.float32, is_act_order=True)
    for convert, dtype, place in [
        (lambda: layer.to(device), torch.float32, device),
        (layer.half, torch.float16, device),
        (lambda: layer.type(torch.bfloat16), torch.bfloat16, device),
        (lambda: layer.to("cpu", torch.float32), torch.float32, "cpu"),
    ]:
        x = inputs(place, 3, dtype=dtype)
        assert_product(convert()(x), x, weight, bias)
        assert (layer.weight.dtype, layer.weight.device.type) == (dtype, place)
    with pytest.raises(dnn.InvalidArguments, match=r"dtype is torch\.float64, not one of"):
        layer.double()
    assert_product(layer(x), x, weight, bias)


@on_each_device
def test_float_weights_follow_the_layers_type(device):
    weight = torch.randn(OUTPUTS, INPUTS, device=device)
    layer, x = Linear(weight).bfloat16(), inputs(device, 3)
    assert_product(layer(x), x, weight.bfloat16().cpu().double())


def test_fp4_weights_with_power_of_two_scales(rng):
    values = rng.integers(0, 16, (OUTPUTS, INPUTS), np.uint8).view(dnn.DType.f4_e2m1.numpy)
    scales = rng.integers(120, 130, (OUTPUTS, 4), np.uint8).view(dnn.DType.e8m0.numpy)
    host, x = QuantizedWeights(values, scales, group_size=GROUP), inputs("cpu", 3)
    layer = pickle.loads(pickle.dumps(Linear(host, dtype=x.dtype)))
    assert_product(layer(x), x, torch.tensor(host.dequantize()).double())


@on_each_device
def test_autocast_chooses_the_type(device):
    layer, weight, bias = random_layer(device, torch.float32)
    x = inputs(device, 3, dtype=torch.float32).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        result = layer(x)
    assert_product(result, x.bfloat16(), weight, bias)
    assert torch.autograd.grad(result.sum(), x)[0].dtype == torch.float32


@on_each_device
@pytest.mark.parametrize("is_act_order", [False, True])
def test_gradients_reach_the_input_and_a_thawed_bias(device, is_act_order):
    layer, weight, _ = random_layer(device, is_act_order=is_act_order)
    x, gradient = inputs(device, 3).requires_grad_(), inputs(device, 3)[:, :OUTPUTS]
    layer.bias.requires_grad_()
    layer(x).backward(gradient)
    assert_product(x.grad, gradient, weight.T, rounds_weights=True)
    assert_product(layer.bias.grad[:, None], gradient.T, torch.ones(1, 3, dtype=torch.float64))


def double_the_result(module, arguments, result):
    return 2 * result


@on_each_device
def test_copies_keep_values_hooks_mode_and_device(device):
    layer, weight, bias = random_layer(device, is_act_order=True)
    layer.eval().register_forward_hook(double_the_result)
    torch.save(layer, file := io.BytesIO())
    on_host = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
    copies = (copy.deepcopy(layer), device), (pickle.loads(pickle.dumps(layer)), device)
    layer.weight = torch.zeros(OUTPUTS, INPUTS)
    for same, place in (*copies, (on_host, "cpu")):
        x = inputs(place, 3)
        assert_product(same(x) / 2, x, weight, bias)
        assert not same.training


@pytest.mark.parametrize("dtype", ["u4", "s8"])
def test_nvidias_layout_is_written_down_whole_and_runs_on_the_cpu(monkeypatch, dtype):
    host, x = quantize(torch.randn(OUTPUTS, INPUTS).numpy(), dtype, GROUP), inputs("cpu", 3)
    layer, weight = Linear(host, dtype=x.dtype), torch.tensor(host.dequantize()).double()
    gpu, own = dnn.Engine("cpu"), parse(layer._layout)
    monkeypatch.setattr(backend_of(gpu), "facts", ptxas.nvidia_facts(90))
    theirs = preferred(own, gpu, dnn.DType.bf16)
    described, asked = (theirs.describe(gpu, dnn.DType.bf16, tag=tag) for tag in (None, "any"))
    assert described.impl.startswith("nvidia")
    assert (described.args, described.impls) == (asked.args, asked.impls)
    packed = repack(_places.place_of(x.device), layer._packed, own, theirs)
    assert_product(torch.ops.dnnpy.linear(x, packed, None, theirs.text, 0), x, weight)
    assert torch.equal(torch.ops.dnnpy.dequantize(packed, theirs.text, x.dtype, 0), weight.to(x))


def test_layers_pickled_by_the_first_release_load():
    stored = pickle.loads((Path(__file__).parents[1] / "data/torch-layers-v0.pickle").read_bytes())
    model, state = stored["model"], stored["state"]
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    x = torch.randn(3, 64)
    assert_product(model[0](x), x, state["0.weight"].double(), state["0.bias"].double())


def test_stored_forms_of_a_later_version_are_refused():
    layer, _, _ = random_layer("cpu")
    state = layer.__getstate__()
    state["dnnpy"]["version"] = 2
    with pytest.raises(dnn.Unimplemented, match="pickled in version 2"):
        Linear.__new__(Linear).__setstate__(state)
    with pytest.raises(dnn.Unimplemented, match="version 2 of the layout"):
        torch.ops.dnnpy.linear(inputs("cpu", 1), layer._packed, None, '{"version": 2}', 0)


@on_each_device
@pytest.mark.parametrize("is_act_order", [False, True])
def test_a_saved_state_loads_exactly_into_another_layer(device, is_act_order):
    source, weight, bias = random_layer(device, is_act_order=is_act_order)
    torch.save(nn.Sequential(source).state_dict(), file := io.BytesIO())
    state, x = torch.load(io.BytesIO(file.getvalue())), inputs(device, 3)
    assert list(state) == ["0.weight", "0.bias"]
    assert torch.equal(state["0.weight"], weight.bfloat16())
    other, hollow = (nn.Sequential(random_layer(device)[0]) for _ in range(2))
    for model in (other, hollow.to("meta").to_empty(device=device)):
        model.load_state_dict(state)
        assert torch.equal(model(x), source(x))
    other.load_state_dict(dict(state))  # Without its metadata.
    assert torch.equal(other(x), source(x))

    state["0.weight"].mul_(-3)
    other.load_state_dict(state)
    assert_product(other(x), x, rounded(state["0.weight"]), bias)


def test_a_wrong_state_is_named_and_changes_nothing():
    (layer, weight, bias), x = random_layer("cpu"), inputs("cpu", 3)
    for state, message in [
        ({"bias": bias}, 'Missing key.*: "weight"\\. $'),
        ({"bias": bias, "weight": torch.ones(3, 3)}, r"weight has shape \[3, 3\], but needs"),
        ({**layer.state_dict(), "other": bias}, 'Unexpected key.*: "other"\\. $'),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
    assert_product(layer(x), x, weight, bias)


@on_each_device
def test_assigning_the_weight_quantizes_it(device):
    (layer, _, bias), x = random_layer(device), inputs(device, 3)
    layer.weight = embedding = nn.Embedding(OUTPUTS, INPUTS, device=device).weight
    assert_product(layer(x), x, rounded(embedding), bias)
    doubled = layer.weight * 2
    layer.weight.data *= 2
    assert_product(layer(x), x, rounded(doubled), bias)


def test_a_device_that_cannot_see_the_host_gets_copies(monkeypatch, engine):
    monkeypatch.setattr(_places, "_host_place", _places._Copying)
    model, stream = nn.Sequential(nn.Linear(INPUTS, OUTPUTS)), dnn.Stream(engine)
    weight, bias = rounded(model[0].weight), model[0].bias.detach().double()
    replace_linears(model, "u4", GROUP, stream=stream)
    assert model[0].descriptor.engine is engine
    for same in (model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        x = torch.randn(3, INPUTS, requires_grad=True)
        assert_product(same(x), x, weight, bias)
    assert torch.equal(model[0].weight, weight.float())


@on_each_device
def test_after_a_warm_up_no_batch_size_compiles(device):
    # No other test has built this shape's programs, even if both devices use one engine.
    outputs = OUTPUTS + (200 if device == "cpu" else 328)
    layer = Linear(torch.randn(outputs, INPUTS, device=device).bfloat16(), torch.ones(outputs))
    layer, engine = layer.half(), layer.descriptor.engine
    for rows, later in [([16], [9, 12]), (None, [1, 7, 100, 5000])]:
        before = engine.programs_built
        warm_up(layer, rows)
        built = engine.programs_built
        assert built > before
        for count in later:
            layer(inputs(device, count, dtype=torch.float16))
        assert engine.programs_built == built
    with pytest.raises(dnn.InvalidArguments, match=r"rows=\[-1\]"):
        warm_up(layer, [-1])


@on_each_device
@pytest.mark.parametrize("is_act_order", [False, True])
def test_shards_give_the_layers_result(device, is_act_order):
    layer, weight, bias = random_layer(device, is_act_order=is_act_order)
    x = inputs(device, 3)
    for rank in range(2):
        rows, columns = (slice(n // 2 * rank, n // 2 * (rank + 1)) for n in (OUTPUTS, INPUTS))
        assert_product(layer.shard(0, rank, 2)(x), x, weight[rows], bias[rows])
        part = x[:, columns]
        assert_product(layer.shard(1, rank, 2)(part), part, weight[:, columns], bias * (rank == 0))


@pytest.mark.parametrize(("dtype", "group_size"), [("s4", 64), ("u8", None), ("u4", 48), (None, 0)])
def test_shards_may_cut_through_groups(dtype, group_size):
    model = nn.Sequential(nn.Linear(192, 16, bias=False))
    weight = model[0].weight.detach()
    if dtype:
        weight = torch.tensor(quantize(weight.numpy(), dtype, group_size).dequantize())
    replace_linears(model, dtype, group_size)
    for rank in range(2):
        assert torch.equal(model[0].shard(1, rank, 2).weight, weight.chunk(2, 1)[rank])


def test_an_act_order_shard_splits_again_and_bad_splits_are_named():
    layer, weight, _ = random_layer("cpu", torch.float32, is_act_order=True)
    assert torch.equal(layer.shard(1, 1, 2).shard(1, 0, 2).weight, weight[:, 64:96].float())
    with pytest.raises(dnn.InvalidArguments, match="64 outputs do not split into 3"):
        layer.shard(0, 0, 3)
    with pytest.raises(dnn.InvalidArguments, match="rank=2 from 0 to 1"):
        layer.shard(0, 2, 2)
