"""The operator under torch's tracers, compiler and graphs."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch_harness import DEVICES, OUTPUTS, assert_product, inputs, on_each_device, random_layer

import dnnpy as dnn


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def operands(layer):
    return layer._packed, layer.bias, layer._layout, 0


@on_each_device
def test_opcheck(device):
    layer, _, _ = random_layer(device)
    layer.bias.requires_grad_()
    x = inputs(device, 3, 1).requires_grad_()
    for operator, arguments in [
        (torch.ops.dnnpy.linear.default, (x, *operands(layer))),
        (torch.ops.dnnpy.linear.no_grad, (x.detach(), layer._packed, None, layer._layout, 0)),
        (torch.ops.dnnpy.dequantize.default, (layer._packed, layer._layout, x.dtype, 0)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@on_each_device
def test_the_operator_refuses_tensors_that_its_layout_does_not_fit(device):
    layer, x = random_layer(device)[0], inputs(device, 3)
    packed, bias, *rest = operands(layer)
    for arguments, message in [
        ((x, packed[:16], bias), r"packed is torch.uint8 \[16\]"),
        ((x[:, :8], packed, bias), r"input has shape \[3, 8\]"),
        ((x, packed, bias[:8]), "bias"),
        *[((x.cpu(), packed, bias), "input is on cpu, but .* on cuda:0")] * (device == "cuda"),
    ]:
        with pytest.raises(dnn.InvalidArguments, match=message):
            torch.ops.dnnpy.linear(*arguments, *rest)


@on_each_device
def test_one_full_graph_serves_every_batch_size_and_its_gradient(device):
    layer, weight, bias = random_layer(device, is_act_order=True)
    compiled = torch.compile(
        lambda x: layer(x.to(layer.weight.dtype)), fullgraph=True, dynamic=True
    )
    for rows in (3, 4, 300):
        x, gradient = inputs(device, rows).requires_grad_(), inputs(device, rows)[:, :OUTPUTS]
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            result = compiled(x)
        assert_product(result, x, weight, bias)
        result.backward(gradient)
        assert_product(x.grad, gradient, weight.T, rounds_weights=True)


@on_each_device
def test_reduce_overhead_under_autocast(device):
    layer, weight, bias = random_layer(device, torch.float32)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        x = inputs(device, 3, dtype=torch.float32)
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            assert_product(compiled(x), x.bfloat16(), weight, bias)
    assert device == "cpu" or torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@on_each_device
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_runs_on_any_device(device, strict):
    layer, weight, bias = random_layer(device)
    rows = {0: torch.export.Dim("rows")}
    model = torch.nn.Sequential(layer)
    program = torch.export.export(model, (inputs(device, 3),), dynamic_shapes=[rows], strict=strict)
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    x = inputs(device, 4)
    assert_product(loaded(x), x, weight, bias)
    x = inputs("cpu", 4)
    packed, own_bias, *rest = operands(layer)
    assert_product(torch.ops.dnnpy.linear(x, packed.cpu(), own_bias.cpu(), *rest), x, weight, bias)


@pytest.mark.filterwarnings("ignore")
def test_tracers_of_real_tensors_see_the_operator():
    (layer, weight, bias), x = random_layer("cpu"), inputs("cpu", 3)
    for traced in (make_fx(layer)(inputs("cpu", 3)), torch.jit.trace(layer, inputs("cpu", 3))):
        assert_product(traced(x), x, weight, bias)


if "cuda" in DEVICES:

    def test_a_cuda_graph_replays_on_new_inputs_and_new_weights():
        (layer, weight, bias), x = random_layer("cuda"), inputs("cuda", 7)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = layer(x * 2)
        for _ in range(2):
            x.normal_()
            graph.replay()
            assert_product(result, x * 2, weight, bias)
            other, weight, bias = random_layer("cuda")
            layer.load_state_dict(other.state_dict())

    def test_it_follows_the_current_cuda_stream_and_allocates_only_its_result():
        (layer, weight, bias), x = random_layer("cuda"), inputs("cuda", 3)
        late, side, engine = torch.zeros_like(x), torch.cuda.Stream(), layer.descriptor.engine
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            layer(late.copy_(-x))
            buffers = engine.buffers_allocated
            torch.cuda._sleep(10**9)
            result = layer(late.copy_(x))
        assert not side.query()
        side.synchronize()
        assert_product(result, x, weight, bias)
        assert engine.buffers_allocated == buffers
