"""Memory stays flat however long a process serves."""

import json
import sys

import pytest
from runtime_harness import filled, matmul_desc, run_python

import dnnpy as dnn
from dnnpy import MemoryDesc
from dnnpy.primitives.base import primitive as primitive_module


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_100_000_executions_over_500_shapes():
    """A CPU device's buffers, and any driver's events and kernels, count as resident bytes."""
    report = json.loads(run_python("from soak import soak; soak(turns=200, warm_up=20)"))
    growth = report["growth"]
    assert (report["shapes"], report["executions"]) == (500, 100_000)
    assert growth["resident_bytes"] < 32 * report["executions"], growth
    assert growth["python_objects"] < 100, growth
    assert growth["live_buffers"] == growth["buffers_of_the_library"] == growth["programs"] == 0


def test_shapes_that_never_return_are_forgotten(engine, stream, monkeypatch):
    """A misaligned call is dispatched on its own, and that must not be kept for ever either."""
    monkeypatch.setattr(primitive_module, "_REMEMBERED_CALLS", 8)
    pd = matmul_desc(engine, m=dnn.RUNTIME, impl="ref")
    primitive, weights = dnn.Primitive(pd), filled(engine, pd.args["weights"], 1)
    created, source = len(primitive._built), filled(engine, MemoryDesc((300,), "f32"), 1)
    for m in range(1, 50):
        src, dst = source.view(MemoryDesc((m, 5), "f32"), 4), MemoryDesc((m, 3), "f32")
        primitive.execute(stream, src=src, weights=weights, dst=(dst := filled(engine, dst, 0)))
        assert (dst.numpy() == 5).all()
        assert len(primitive._calls) <= 8 and created <= len(primitive._built) <= created + 8
