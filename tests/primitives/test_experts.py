"""Sorting by expert and combining, alone and as a whole block, against numpy."""

import numpy as np
import pytest
from harness import assert_within, execute, random_arguments

import dnnpy as dnn
from dnnpy import RUNTIME, Attr
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Glu, Sum


def sort_descs(tokens, choices, width, experts, dtype="f16"):
    rows = RUNTIME if tokens == RUNTIME else tokens * choices
    return {
        "src": Desc((tokens, width), dtype),
        "indices": Desc((tokens, choices), "s32"),
        "dst": Desc((rows, width), dtype),
        "offsets": Desc((experts,), "s32"),
    }


@pytest.mark.parametrize(("choices", "width", "experts"), [(2, 64, 8), (3, 21, 300)])
def test_the_sort_is_stable_and_drops_what_names_no_expert(stream, rng, choices, width, experts):
    pd = dnn.SortByExpertDesc(stream.engine, **sort_descs(RUNTIME, choices, width, experts))
    for tokens in (1, 37, 70_000 // width * 60, 0):
        descs = sort_descs(tokens, choices, width, experts)
        descs["positions"] = descs["indices"]
        indices = rng.integers(-1, experts + 1, (tokens, choices)) * rng.choice(
            [1, 1, 2**20], choices
        )
        src = rng.integers(-99, 99, (tokens, width))
        results = execute(pd, stream, {"src": src, "indices": indices}, descs)
        slots = np.flatnonzero((indices >= 0) & (indices < experts))
        slots = slots[np.argsort(indices.flat[slots], kind="stable")]
        positions = np.full(indices.shape, -1)
        positions.flat[slots] = np.arange(len(slots))
        np.testing.assert_array_equal(results["positions"], positions)
        counts = np.bincount(indices.flat[slots], minlength=experts)
        np.testing.assert_array_equal(results["offsets"], counts.cumsum())
        np.testing.assert_array_equal(results["dst"][: len(slots)], src[slots // choices])
        assert np.isnan(results["dst"][len(slots) :]).all()


@pytest.mark.parametrize(("softmax", "width"), [(False, 64), (True, 21)])
def test_combine(stream, rng, softmax, width):
    tensors = (
        Desc((11, width), "f16"),
        Desc((9, 3), "s32"),
        Desc((9, 3), "bf16"),
        Desc((9, width), "f32"),
    )
    pd = dnn.CombineExpertsDesc(stream.engine, *tensors, Attr(post_ops=[Sum()]), softmax=softmax)
    values = random_arguments(rng, pd.args)
    positions = values["positions"] = rng.choice([*range(-1, 12), 2**31 - 1], (9, 3))
    weights = values["weights"] = values["weights"] * (64 if softmax else 1)
    if softmax:
        weights = np.exp(weights - weights.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
    exists = (positions >= 0) & (positions < 11)
    terms = (weights * exists)[..., None] * values["src"][positions * exists]
    result, error = execute(pd, stream, values)["dst"], abs(terms).sum(axis=1) * 2**-17
    assert_within(result, terms.sum(axis=1), error, values, pd.attr, "f32")


def test_one_recording_of_a_block_serves_any_routing(stream, rng):
    tokens, width, hidden, experts, k = 5, 32, 24, 6, 2
    engine, rows = stream.engine, tokens * k
    shapes = {
        "x": (tokens, width), "router": (width, experts), "logits": (tokens, experts),
        "chosen": (tokens, k), "sorted": (rows, width), "up": (experts, width, 2 * hidden),
        "hidden": (rows, hidden), "down": (experts, hidden, width), "y": (tokens, width),
    }  # fmt: skip
    m = {
        n: dnn.Memory.from_numpy(engine, rng.normal(size=s).astype("f4") / 4)
        for n, s in shapes.items()
    }
    for name, dims in (
        ("indices", (tokens, k)),
        ("positions", (tokens, k)),
        ("offsets", (experts,)),
    ):
        m[name] = dnn.Memory(engine, Desc(dims, "s32"))

    def call(kind, unlisted=(), options=None, **names):
        descs = {role: m[name].desc for role, name in names.items() if role not in unlisted}
        primitive = kind(engine, **descs, **options or {}).create()
        primitive.execute(stream, **{role: m[name] for role, name in names.items()})

    swiglu, routed = {"attr": Attr(post_ops=[Glu("swish", 1)])}, {"offsets": "offsets"}
    with stream.record() as step:
        call(dnn.MatmulDesc, src="x", weights="router", dst="logits")
        call(dnn.TopKDesc, src="logits", indices="indices", values="chosen")
        places = {"indices": "indices", "positions": "positions"}
        call(dnn.SortByExpertDesc, ["positions"], src="x", dst="sorted", **places, **routed)
        call(
            dnn.GroupedMatmulDesc,
            routed,
            swiglu,
            src="sorted",
            weights="up",
            dst="hidden",
            **routed,
        )
        call(dnn.GroupedMatmulDesc, routed, src="hidden", weights="down", dst="sorted", **routed)
        tensors = {"src": "sorted", "positions": "positions", "weights": "chosen", "dst": "y"}
        call(dnn.CombineExpertsDesc, (), {"softmax": True}, **tensors)

    router, up, down = (m[name].numpy().astype(float) for name in ("router", "up", "down"))
    for _ in range(3):
        x = rng.normal(size=(tokens, width)).astype("f4")
        m["x"].write(stream, x)
        step(stream)
        indices = np.argsort(-(x @ router))[:, :k]
        shares = np.exp(np.take_along_axis(x @ router, indices, 1))
        both = np.einsum("th,tkhf->tkf", x, up[indices])
        gated = both[..., ::2] / (1 + np.exp(-both[..., ::2])) * both[..., 1::2]
        y = np.einsum(
            "tk,tkf,tkfh->th", shares / shares.sum(1, keepdims=True), gated, down[indices]
        )
        np.testing.assert_allclose(m["y"].numpy(), y, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": Desc((4, 2), "u8")}, "indices is u8, but must be s32"),
        ({"indices": Desc((3, 2), "s32")}, "the tokens, along axis 0"),
        ({"dst": Desc((4, 8), "f16")}, r"must be f16 \(8, 8\)"),
        ({"offsets": Desc((0,), "s32")}, "one for each expert"),
    ],
)
def test_bad_sorts_are_named(engine, change, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        dnn.SortByExpertDesc(engine, **sort_descs(4, 2, 8, 3) | change)
