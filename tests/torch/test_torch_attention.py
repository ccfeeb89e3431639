"""dnnpy.torch's attention, judged by torch's in float64, and by transformers' eager one."""

import pytest
from runtime_harness import run_python

import dnnpy as dnn

torch = pytest.importorskip("torch")
from torch.nn.functional import scaled_dot_product_attention as theirs  # noqa: E402

from dnnpy.torch import scaled_dot_product_attention as ours  # noqa: E402
from dnnpy.torch._places import place_of  # noqa: E402


@pytest.fixture(params=["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def device(request):
    torch.manual_seed(0)
    return request.param


def random(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def check(*tensors, tolerance=2e-5, **options):
    exact = theirs(*(t.double() if t.is_floating_point() else t for t in tensors), **options)
    result = ours(*tensors, **options)
    assert result.dtype == tensors[0].dtype
    torch.testing.assert_close(result.double(), exact, atol=tolerance, rtol=0)


def test_masks_causality_and_grouped_heads(device):
    q, k, v, bias = random(device, (2, 4, 9, 16), (2, 2, 21, 16), (2, 2, 21, 8), (4, 1, 21))
    allowed = torch.rand(2, 1, 9, 21, device=device) > 0.4
    allowed[0, 0, 3] = False
    check(q, k, v, enable_gqa=True, is_causal=True)
    check(q, k, v, bias, enable_gqa=True, scale=0.3)
    check(q, k, v, allowed, enable_gqa=True)


def test_half_types_on_a_models_strides(device):
    (qkv,) = random(device, (2, 150, 12, 64), dtype=torch.bfloat16)
    q, k, v = qkv.transpose(1, 2).split((8, 2, 2), 1)
    check(q, k, v, is_causal=True, enable_gqa=True, tolerance=2e-2)
    check(q[:, :, -1:], k, v, enable_gqa=True, tolerance=2e-2)
    assert ours(q, k, v, enable_gqa=True).transpose(1, 2).is_contiguous()


def test_other_ranks_broadcasts_odd_addresses_and_nothing_at_all(device):
    for shapes in (
        [(5, 16), (7, 16), (7, 16)],
        [(2, 3, 1, 5, 16), (3, 1, 7, 16), (1, 7, 16)],
        [(1, 0, 16), (1, 7, 16), (1, 7, 16)],
    ):
        check(*random(device, *shapes))
    q, k = random(device, (5, 17), (16, 7))
    check(q[:, 1:], k.T, k.T)


def test_a_growing_cache_compiles_nothing(device):
    q, cache = random(device, (1, 2, 1, 16), (1, 2, 40, 16))
    engine = place_of(q.device).engine
    for length in range(2, 40):
        check(q, *[cache[:, :, :length].contiguous()] * 2)
        if length == 2:
            built = engine.programs_built
    assert 0 < built == engine.programs_built


def test_gradients_and_the_operators_contract(device):
    inputs = [
        t.requires_grad_() for t in random(device, (1, 4, 5, 16), *[(1, 2, 5, 16)] * 2, (5, 5))
    ]
    found, exact = (
        torch.autograd.grad(attend(*given, enable_gqa=True).square().sum(), inputs)
        for attend, given in ((ours, inputs), (theirs, [t.double() for t in inputs]))
    )
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=0)
    torch.library.opcheck(torch.ops.dnnpy.attention, (*inputs[:3], None, None, True, None, None))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs, enable_gqa=True), ours(*inputs, enable_gqa=True))


def test_bad_input_is_named(device):
    q, k = random(device, (1, 4, 5, 16), (1, 2, 7, 16))
    for action, message in (
        (lambda: ours(q, k, k), "pass enable_gqa=True"),
        (lambda: ours(q, q, q, dropout_p=0.1), "there is no dropout"),
        (lambda: ours(q, q, q, q), "do not broadcast"),
        (lambda: ours(q, q[..., :8], q), "head size"),
        (lambda: ours(q, q, [1]), "value must be a torch.Tensor"),
        (lambda: ours(q.int(), q, q), "torch.int32"),
    ):
        with pytest.raises(dnn.Error, match=message):
            action()


SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.3}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
MODELS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 4, "attn_logit_softcapping": 1.0},
    "gpt_oss": DECODER | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
    "bert": SIZES,
}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_models_give_their_eager_results(device, name):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **MODELS[name])
    model = transformers.AutoModel.from_config(config, attn_implementation="dnnpy")
    model, tokens = model.eval().to(device), torch.randint(1, 50, (2, 9), device=device)
    padded = (torch.arange(9, device=device) >= torch.tensor([[0], [3]], device=device)).long()

    def states():
        whole = model(tokens).last_hidden_state
        found = [whole, model(tokens, padded).last_hidden_state[padded.bool()]]
        if name != "bert":
            cache = model(tokens[:, :6], use_cache=True).past_key_values
            found += (model(t, past_key_values=cache)[0] for t in tokens[:, 6:].split((2, 1), 1))
        return found

    with (
        torch.no_grad(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run,
    ):
        found = states()
    assert "dnnpy::attention" in {event.name for event in run.events()}
    model.set_attn_implementation("eager")
    torch.testing.assert_close(found, states(), atol=2e-4, rtol=0)


def test_the_name_is_known_whichever_is_imported_first():
    pytest.importorskip("transformers")
    code = """
        import sys, dnnpy.torch
        assert "transformers" not in sys.modules
        from transformers import AttentionInterface, AttentionMaskInterface
        print("dnnpy" in AttentionInterface(), "dnnpy" in AttentionMaskInterface())
    """
    assert run_python(code, prelude="") == "True True"
