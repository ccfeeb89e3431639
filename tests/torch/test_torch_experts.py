"""Experts, judged by a loop over the experts in float64."""

import copy
import io
import pickle

import ptxas
import pytest
import torch
from checkpoint_harness import random_gguf
from torch_harness import DEVICES, GROUP, INPUTS, on_each_device

import dnnpy as dnn
from dnnpy._runtime.engine import backend_of
from dnnpy.checkpoints import from_gguf, quantize
from dnnpy.post_ops import Glu
from dnnpy.torch import Experts, _places, warm_up
from dnnpy.torch._layout import parse, preferred
from dnnpy.torch._packing import repack

COUNT, WIDTH, CHOICES = 4, 96, 2
GLU = Glu("swish", 1.702, limit=1.5, shift=1)
SHAPES = (COUNT, 2 * WIDTH, INPUTS), (COUNT, INPUTS, WIDTH)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def random_experts(device, dtype=torch.float32, **options):
    """u4 experts, and their weights and biases in float64."""
    lists = [[quantize(w.numpy(), "u4", GROUP) for w in torch.randn(s) / 10] for s in SHAPES]
    biases = [torch.randint(-64, 64, shape[:2]) / 64 for shape in SHAPES]  # Exact in every type.
    experts = Experts(*lists, *biases, **{"glu": GLU, "dtype": dtype, **options}).to(device)
    floats = [torch.stack([torch.tensor(w.dequantize()) for w in each]) for each in lists]
    return experts, [tensor.double() for tensor in (*floats, *biases)]


def routed(device, tokens=3, dtype=torch.float32):
    """Expert 2 gets no token."""
    logits = torch.randn(tokens, COUNT).index_fill(1, torch.tensor(2), -100).to(device)
    weights, index = logits.softmax(1).topk(CHOICES)
    return torch.randn(tokens, INPUTS, dtype=dtype).to(device), index, weights


def expected(floats, x, index, weights):
    x, index, weights = x.cpu().double(), index.cpu(), weights.cpu().double()
    result = torch.zeros_like(x)
    for expert, (gate_up, down, gate_up_bias, down_bias) in enumerate(zip(*floats, strict=True)):
        gate, up = (x @ gate_up.T + gate_up_bias).chunk(2, 1)
        gate, up = gate.clamp(max=GLU.limit), up.clamp(-GLU.limit, GLU.limit)
        y = (gate * torch.sigmoid(1.702 * gate) * (up + 1)) @ down.T + down_bias
        result = result + y * (weights * (index == expert)).sum(1, keepdim=True)
    return result


def assert_near(result, exact):
    """In 16 bits, the weights, the gated values and each expert's result are rounded too."""
    share = 2.0**-17 if result.dtype == torch.float32 else 2 * torch.finfo(result.dtype).eps
    bound = share * float(exact.detach().abs().max())
    torch.testing.assert_close(result.cpu().double(), exact, rtol=0, atol=bound)


def check(experts, floats, *arguments):
    result = experts(*arguments)
    assert (result.dtype, result.device) == (arguments[0].dtype, arguments[0].device)
    assert_near(result, expected(floats, *arguments))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_token_gets_the_weighted_sum_of_its_experts(device, dtype):
    experts, floats = random_experts(device, dtype)
    assert sum(t.nbytes for t in experts.buffers()) < sum(w.numel() for w in floats[:2])
    for tokens in (3, 150):
        check(experts, floats, *routed(device, tokens, dtype))
    x, index, weights = routed(device, 3, dtype)
    index[0], index[1, 0] = COUNT, -1
    check(experts, floats, *(t.T.contiguous().T for t in (x, index.int(), weights)))
    assert experts(x[:0], index[:0], weights[:0]).shape == (0, INPUTS)


@on_each_device
def test_float_weights_may_be_interleaved_and_follow_autocast(device):
    floats = [tensor.bfloat16().double() for tensor in random_experts("cpu")[1]]
    given = [tensor.to(device, torch.bfloat16) for tensor in floats]
    for i in (0, 2):
        given[i] = torch.stack(given[i].chunk(2, 1), 2).flatten(1, 2)
    experts = Experts(*given, glu=GLU, interleaved=True)
    x, *routes = routed(device)
    with torch.autocast(device, torch.bfloat16):
        assert_near(experts(x, *routes), expected(floats, x.bfloat16(), *routes))
    assert torch.equal(experts.state_dict()["gate_up_proj"], given[0].cpu())


@on_each_device
@pytest.mark.parametrize("kind", ["Q4_K", "IQ4_XS", "per output", "partial groups"])
def test_other_schemes_keep_their_values(rng, device, kind):
    def layer(*shape):
        if kind.isupper():
            stored, floats = random_gguf(rng, kind, shape, 2e-5)
            return from_gguf(*stored), floats
        host = quantize(rng.normal(0, 0.1, shape), "s8", None if kind == "per output" else 96)
        return host, host.dequantize()

    pairs = [[layer(outputs, 256) for _ in range(COUNT)] for outputs in (512, 256)]
    experts = Experts(*([host for host, _ in each] for each in pairs), glu=GLU).to(device)
    floats = [torch.stack([torch.tensor(w) for _, w in each]) for each in pairs]
    assert all(map(torch.equal, experts.state_dict().values(), floats))
    exact = [*(w.double() for w in floats), *torch.zeros(2, COUNT)]
    check(experts, exact, torch.randn(3, 256).to(device), *routed(device)[1:])


@on_each_device
def test_it_is_moved_copied_and_saved_with_its_codes(device):
    experts, floats = random_experts(device, torch.bfloat16)
    arguments, state = routed(device), experts.float().state_dict()
    names = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
    exact = dict(zip(names, (tensor.float() for tensor in floats), strict=True))
    torch.testing.assert_close({n: t.cpu() for n, t in state.items()}, exact, rtol=0, atol=0)
    torch.save(state, file := io.BytesIO())
    other = random_experts(device)[0]
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for same in (experts, other, copy.deepcopy(experts), pickle.loads(pickle.dumps(experts))):
        check(same, floats, *arguments)
    check(experts.cpu(), floats, *routed("cpu"))
    with pytest.raises(RuntimeError, match=r"down_proj: it must be .* \[4, 128, 96\]"):
        other.load_state_dict(exact | {"down_proj": exact["down_proj"].mT})
    later = pickle.dumps(experts).replace(b'{"version": 1,', b'{"version": 2,')
    with pytest.raises(dnn.Unimplemented, match="experts are stored in version 2"):
        pickle.loads(later)


@on_each_device
@pytest.mark.parametrize("compiles", [False, True])
def test_gradients_and_one_full_graph_for_every_batch_size(device, compiles):
    experts, floats = random_experts(device)
    biases = list(experts.requires_grad_().parameters())
    run = torch.compile(experts, fullgraph=True, dynamic=True) if compiles else experts
    for tokens in (3, 150):
        x, index, weights = routed(device, tokens)
        ours = [x.requires_grad_(), weights.requires_grad_(), *biases]
        theirs = [t.detach().cpu().double().requires_grad_() for t in (x, weights, *floats[2:])]
        with torch.compiler.set_stance("default" if tokens == 3 else "fail_on_recompile"):
            result = run(x, index, weights)
        exact = expected([*floats[:2], *theirs[2:]], theirs[0], index, theirs[1])
        assert_near(result, exact)
        gradient = torch.randn_like(result)
        found = list(torch.autograd.grad(result, ours, gradient))
        found[2] = found[2].view(COUNT, WIDTH, 2).mT
        for each, wanted in zip(
            found, torch.autograd.grad(exact, theirs, gradient.cpu().double()), strict=True
        ):
            assert_near(each.reshape(wanted.shape), wanted)


@on_each_device
def test_an_exported_program_is_saved_and_runs(device):
    experts, floats = random_experts(device)
    program = torch.export.export(experts, routed(device))
    torch.export.save(program, file := io.BytesIO())
    check(torch.export.load(io.BytesIO(file.getvalue())).module(), floats, *routed(device))


def test_bad_arguments_are_named():
    experts, floats = random_experts("cpu")
    gate_up, down, gate_up_bias, _ = (tensor.float() for tensor in floats)
    x, index, weights = routed("cpu")
    ragged = [quantize(down[0, :rows].numpy()) for rows in (4, 8)]
    for call, message in [
        (lambda: Experts(gate_up, down[1:]), r"\[4, 192, 128\] and down \[3, 128, 96\]"),
        (lambda: Experts(gate_up[:0], down[:0]), "none of them 0"),
        (lambda: Experts(gate_up[0], down), "gate_up must be a 3-D tensor"),
        (lambda: Experts(gate_up, ragged), "down's experts differ in shape"),
        (lambda: Experts(gate_up, down, None, gate_up_bias), r"needs \[4, 128\]"),
        (lambda: Experts(gate_up, down, glu="silu"), "glu must be"),
        (lambda: experts(x.half(), index, weights), "made for torch.float32"),
        (lambda: experts(x[None], index, weights), r"need \[T, 128\]"),
        (lambda: experts(x, index[1:], weights[1:]), r"\[2, 2\] and \[2, 2\], but need"),
        (lambda: experts(x, index, weights[:, :1]), r"\[3, 2\] and \[3, 1\], but need"),
        (lambda: experts(x, weights, weights), "top_k_index is torch.float32"),
        (lambda: experts(x, index, index), "top_k_weights's dtype"),
        (lambda: experts(x, index.tolist(), weights), "top_k_index must be a torch.Tensor"),
    ]:
        with pytest.raises(dnn.InvalidArguments, match=message):
            call()
    gelu = random_experts("cpu", glu=Glu("gelu_erf"))[0]
    with pytest.raises(dnn.Unimplemented, match="gradients only with swish"):
        gelu(x.requires_grad_(), index, weights).sum().backward()


def test_nvidias_layout_suits_its_tensor_cores_and_runs_on_the_cpu(monkeypatch):
    experts, floats = random_experts("cpu", torch.bfloat16)
    gpu, host, stored = dnn.Engine("cpu"), _places.place_of(torch.device("cpu")), []
    monkeypatch.setattr(backend_of(gpu), "facts", ptxas.nvidia_facts(90))
    for layer, glu in ((experts._gate_up, GLU), (experts._down, None)):
        own = parse(layer._layout)
        theirs = preferred(own, gpu, dnn.DType.bf16)
        assert (theirs.descs == own.descs) == bool(backend_of(host.engine).facts.nvidia_sm)
        assert theirs.describe(gpu, dnn.DType.bf16, glu=glu).impl.startswith("nvidia:")
        stored.append((repack(host, layer._packed, own, theirs), layer.bias, theirs.text))
    (*first, first_text), (*second, second_text) = stored
    operands = *first, *second, first_text, second_text, experts._settings
    arguments = routed("cpu", 3, torch.bfloat16)
    assert_near(torch.ops.dnnpy.experts(*arguments, *operands), expected(floats, *arguments))


def test_a_device_that_cannot_see_the_host_gets_copies(monkeypatch, engine):
    place = _places._Copying(dnn.Stream(engine))
    monkeypatch.setattr(_places, "_default_host_place", lambda: place)
    monkeypatch.setattr(dnn.torch._experts_ops, "_bound", dnn.torch._experts_ops._bound.__wrapped__)
    experts, floats = random_experts("cpu")
    x, index, weights = routed("cpu")
    for _ in range(2):
        check(experts, floats, x, index, weights.mul_(2))


@on_each_device
def test_nothing_is_compiled_after_warming_up(device):
    experts, floats = random_experts(device, torch.bfloat16)
    warm_up(experts)
    engine = experts.descriptors[0].engine
    built = engine.programs_built
    for tokens in (1, 9, 41):
        check(experts, floats, *routed(device, tokens, torch.bfloat16))
    assert engine.programs_built == built


if "cuda" in DEVICES:

    def test_a_cuda_graph_replays_whichever_experts_are_chosen():
        experts, floats = random_experts("cuda", torch.bfloat16)
        arguments = routed("cuda", 3, torch.bfloat16)
        assert all(pd.impl.startswith("nvidia:") for pd in experts.descriptors)
        check(experts, floats, *arguments)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = experts(*arguments)
        for _ in range(3):
            for old, new in zip(arguments, routed("cuda", 3, torch.bfloat16), strict=True):
                old.copy_(new)
            graph.replay()
            assert_near(result, expected(floats, *arguments))
