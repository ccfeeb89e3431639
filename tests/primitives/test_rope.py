"""Rotary embedding, against multiplication by complex numbers."""

import harness
import numpy as np
import pytest

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc


def rotated(x, cos, sin, position, token_axis, interleaved):
    x = np.moveaxis(x, token_axis, -2).astype(np.float64)
    pairs = cos.shape[1]
    real = np.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    turn = (cos + 1j * sin)[position : position + x.shape[-2]]
    turned = (x[..., real] + 1j * x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return np.moveaxis(x, -2, token_axis)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dims", "dtype", "token_axis", "pairs"),
    [((2, 3, 5, 64), "f16", -2, 32), ((2, 5, 3, 45), "f32", 1, 16), ((5, 10), "bf16", 0, 3)],
)
def test_rope(engine, stream, rng, dims, dtype, token_axis, pairs, interleaved):
    table = MemoryDesc((9, pairs), "f32")
    problem = engine, MemoryDesc(dims, dtype), table, table
    settings = {"token_axis": token_axis, "interleaved": interleaved}
    impls = dnn.RopeDesc(*problem, **settings).impls
    assert len(impls) == 1 + (pairs % 8 == 0)
    for impl in impls:
        pd = dnn.RopeDesc(*problem, **settings, impl=impl)
        values = harness.random_arguments(rng, pd.args) | {"position": [4]}
        exact = rotated(values["src"], values["cos"], values["sin"], 4, **settings)
        result = harness.execute(pd, stream, values)["dst"]
        harness.assert_within(result, exact, 1e-6, values, pd.attr, dtype)


@pytest.mark.parametrize("impl", ["vector", "ref"])
@pytest.mark.parametrize("shape", [(5,), (2, 5, 1, 1)])
def test_a_position_for_each_token(engine, stream, rng, shape, impl):
    src, table = MemoryDesc((2, 5, 3, 20), "f32"), MemoryDesc((9, 8), "f32")
    positions = rng.integers(0, 9, shape)
    positions.flat[[1, 3]] = -1, 9
    pd = dnn.RopeDesc(
        engine, src, table, table, token_axis=1, positions=MemoryDesc(shape, "s32"), impl=impl
    )
    values = harness.random_arguments(rng, pd.args) | {"positions": positions}
    cos, sin = (np.vstack([values[name], np.full(8, np.nan)]) for name in ("cos", "sin"))
    by_sequence = np.broadcast_to(positions.reshape(-1, 5), (2, 5))
    exact = [
        rotated(x, cos[at], sin[at], 0, 0, False)
        for x, at in zip(values["src"], by_sequence, strict=True)
    ]
    np.testing.assert_allclose(harness.execute(pd, stream, values)["dst"], exact, atol=1e-6)


@pytest.mark.parametrize("positions", [((4,), "s32"), ((3,), "f32"), ((3, 8), "s32"), ((), "s32")])
def test_bad_positions(engine, positions):
    src, table = MemoryDesc((3, 8), "f32"), MemoryDesc((9, 4), "f32")
    with pytest.raises(dnn.InvalidArguments, match=r"positions is .* s32 with dims \(3,\) or"):
        dnn.RopeDesc(engine, src, table, table, positions=MemoryDesc(*positions))


@pytest.fixture
def tables(engine, rng):
    """Two views of one buffer, in which each row holds its cosines and then its sines."""
    both = dnn.Memory.from_numpy(engine, rng.normal(size=(6, 16)).astype(np.float32))
    return {"cos": both.submemory((6, 8), (0, 0)), "sin": both.submemory((6, 8), (0, 8))}


def runtime_rope(engine, tables, impl=None):
    src = MemoryDesc((RUNTIME, 2, 16), "f32")
    table_descs = (table.desc for table in tables.values())
    return dnn.RopeDesc(engine, src, *table_descs, token_axis=0, impl=impl).create()


@pytest.mark.parametrize("impl", ["vector", "ref"])
def test_in_place_at_a_position_given_per_call(engine, stream, rng, tables, impl):
    rope = runtime_rope(engine, tables, impl)
    built = engine.programs_built
    for position, tokens in [(0, 4), (4, 1), (5, 1)]:
        x = rng.normal(size=(tokens, 2, 16)).astype(np.float32)
        memory = dnn.Memory.from_numpy(engine, x)
        rope.execute(stream, src=memory, dst=memory, position=position, **tables)
        exact = rotated(x, tables["cos"].numpy(), tables["sin"].numpy(), position, 0, False)
        np.testing.assert_allclose(memory.numpy(), exact, atol=1e-6)
    assert engine.programs_built == built


@pytest.mark.parametrize("position", [-1, 5, 6, 2**31 - 1])
def test_a_position_outside_the_tables(engine, stream, tables, position):
    rope = runtime_rope(engine, tables)
    memory = dnn.Memory.from_numpy(engine, np.ones((2, 2, 16), np.float32))
    args = {"src": memory, "dst": memory, **tables}
    for call in (lambda **given: rope.execute(stream, **given), rope.bind):
        with pytest.raises(dnn.InvalidArguments, match=f"position={position} with 2 .* 0 to 5"):
            call(position=position, **args)
    assert (memory.numpy() == 1).all()

    on_device = dnn.Memory.from_numpy(engine, [position], rope.descriptor.args["position"])
    rope.execute(stream, position=on_device, **args)
    for token, row in enumerate(memory.numpy()):
        assert (np.isnan(row) == (not 0 <= position + token < 6)).all()


@pytest.mark.parametrize(
    ("cos", "sin", "token_axis", "message"),
    [
        ((4, 8), (4, 8), 0, "8 pairs do not fit the 8 columns"),
        ((4, 4), (5, 4), 0, "both must be"),
        ((4,), (4,), 0, "both must be"),
        ((4, 4), (4, 4), -1, "is the last axis"),
        ((4, 4), (4, 4), 2, "token_axis=2 is not an axis"),
    ],
)
def test_bad_descriptors(engine, cos, sin, token_axis, message):
    descs = (MemoryDesc(dims, "f32") for dims in ((3, 8), cos, sin))
    with pytest.raises(dnn.InvalidArguments, match=message):
        dnn.RopeDesc(engine, *descs, token_axis=token_axis)
