"""Recorded steps, on whichever runtime the suite runs."""

import gc

import numpy as np
import pytest
from runtime_harness import arguments, filled, matmul_desc

import dnnpy as dnn
from dnnpy import Memory, MemoryDesc

ROW = MemoryDesc((3, 64), "f32")


@pytest.fixture
def stream(engine):
    return dnn.Stream(engine)


def adder(engine, amount=1):
    return dnn.EltwiseDesc(engine, "linear", ROW, alpha=1, beta=amount).create()


def test_calls_are_noted_and_then_run_on_the_present_contents(engine, stream, rng):
    weights = rng.normal(size=(64, 64)).astype(np.float32)
    x, y, z = (filled(engine, ROW, np.nan) for _ in range(3))
    norm = dnn.RmsNormDesc(engine, ROW).create()
    layer = matmul_desc(engine, 3, 64, 64).create()
    bound = layer.bind(src=y, weights=Memory.from_numpy(engine, weights), dst=z)
    x.write(stream, np.ones(ROW.dims))
    with stream.record() as step:
        norm.execute(stream, src=x, dst=y)
        bound(stream)
    assert np.isnan(y.numpy()).all() and np.isnan(z.numpy()).all()
    for runner in (stream, stream, dnn.Stream(engine)):
        values = rng.normal(size=ROW.dims).astype(np.float32)
        x.write(runner, values, blocking=False)
        assert isinstance(step(runner), dnn.Pending)
        normed = values / np.sqrt(np.mean(values.astype(float) ** 2, -1, keepdims=True) + 1e-5)
        np.testing.assert_allclose(z.numpy(), normed @ weights, atol=1e-4)


def test_a_long_chain_keeps_its_order_and_each_calls_numbers(engine, stream):
    x = filled(engine, ROW, 0)
    pd = dnn.BinaryDesc(engine, "add", ROW, MemoryDesc((1, 1), "f32"), ROW)
    add, halve = pd.create(), dnn.EltwiseDesc(engine, "linear", ROW, alpha=0.5).create()
    expected = np.float32(0)
    with stream.record() as step:
        for amount in range(100):
            add.execute(stream, src_0=x, src_1=filled(engine, pd.args["src_1"], amount), dst=x)
            halve.execute(stream, src=x, dst=x)
    for _ in range(3):
        step(stream)
        for amount in range(100):
            expected = (expected + np.float32(amount)) / 2
    assert (x.numpy() == expected).all()


def test_it_keeps_its_memories_and_its_scratchpad_alive(engine, stream):
    small, pool = matmul_desc(engine, k=2, n=4, dst="u4"), dnn.MemoryPool(stream)
    args = arguments(small) | {"src": pool.memory(small.args["src"])}
    args["src"].write(stream, np.full((4, 2), 3))
    with stream.record() as step:
        small.create().execute(stream, **args)
    dst, large = args["dst"], matmul_desc(engine, 9999, 2, 4, dst="u4")
    del args
    gc.collect()
    large.create().execute(stream, **arguments(large))
    pool.memory(small.args["src"]).write(stream, np.zeros((4, 2)))
    step(stream)
    assert (dst.numpy() == 6).all()


def test_a_step_may_be_empty_or_hold_other_steps(engine, stream):
    x = filled(engine, ROW, 0)
    with stream.record() as nothing:
        pass
    with stream.record() as inner:
        done = adder(engine).execute(stream, src=x, dst=x)
        adder(engine).execute(stream, [done], src=x, dst=x)
    with stream.record() as outer:
        for step in (inner, nothing, inner):
            step(stream)
    nothing(stream).wait()
    outer(stream)
    assert (x.numpy() == 4).all()


def test_other_streams_run_meanwhile_and_can_be_awaited(engine, stream):
    x, y, other = filled(engine, ROW, 0), filled(engine, ROW, 0), dnn.Stream(engine)
    with stream.record() as step:
        adder(engine).execute(stream, src=x, dst=y)
        done = adder(engine).execute(other, src=x, dst=x)
        assert (x.numpy() == 1).all()
    step(stream, wait_for=[done])
    assert (y.numpy() == 2).all()


def test_what_cannot_be_recorded_is_named_and_the_recording_goes_on(engine, stream):
    x, add = filled(engine, ROW, 0), adder(engine)
    elsewhere = add.bind(src=x, dst=filled(engine, ROW, 0))(dnn.Stream(engine))
    with stream.record() as step:
        done = add.execute(stream, src=x, dst=x)
        for action, name in (
            (stream.wait, "a wait"),
            (done.wait, "a wait"),
            (done.event, "an event"),
            (x.numpy, "a read"),
            (lambda: x.write(stream, np.ones(ROW.dims)), "a write"),
            (lambda: x.write(stream, np.ones(ROW.dims), blocking=False), "a write"),
            (lambda: add.execute(stream, [elsewhere], src=x, dst=x), "wait_for"),
            (stream.record().__enter__, "another recording"),
        ):
            with pytest.raises(dnn.InvalidArguments, match=f"{name}.* cannot be recorded"):
                action()
        with pytest.raises(dnn.InvalidArguments, match="still open"):
            step(stream)
    step(stream)
    assert (x.numpy() == 1).all()


def test_a_block_that_raises_leaves_no_half_step_and_a_working_stream(engine, stream):
    x = filled(engine, ROW, 0)
    with pytest.raises(ZeroDivisionError), stream.record() as step:
        adder(engine).execute(stream, src=x, dst=x)
        raise ZeroDivisionError
    with pytest.raises(dnn.InvalidArguments, match="raised an error"):
        step(stream)
    adder(engine).execute(stream, src=x, dst=x)
    assert (x.numpy() == 1).all()


def test_a_replay_builds_and_allocates_nothing(engine, stream):
    pd = matmul_desc(engine, 1, 8192, 16, dst="u4")
    args = arguments(pd, weights=2**-10)
    with stream.record() as step:
        pd.create().execute(stream, **args)
    before = engine.programs_built, engine.buffers_allocated
    step(stream)
    assert (args["dst"].numpy() == 8).all()
    assert (engine.programs_built, engine.buffers_allocated) == before


def test_verbose_times_each_call_of_a_replay(engine, stream, caplog, request):
    x = filled(engine, ROW, 0)
    with stream.record() as step:
        for _ in range(2):
            adder(engine).execute(stream, src=x, dst=x)
    request.addfinalizer(lambda: dnn.set_verbose("none"))
    dnn.set_verbose("profile_exec")
    step(stream)
    assert caplog.text.count("primitive,exec,") == 2 and (x.numpy() == 2).all()
