"""A server's day in a few seconds: 500 shapes in turn, called in every way. It prints its usage."""

import gc
import itertools
import json
import resource
from pathlib import Path

import numpy as np
from runtime_harness import arguments, filled, matmul_desc

import dnnpy as dnn
from dnnpy import MemoryDesc
from dnnpy._runtime.interface import Storage


def int4_batches(engine):
    """One primitive with a RUNTIME M, on the device's best kernels."""
    attr = dnn.Attr(scales={"weights": dnn.Quant(0b11, (128, 1), "f16")})
    rows = MemoryDesc((dnn.RUNTIME, 256), "f16")
    pd = dnn.MatmulDesc(engine, rows, MemoryDesc((256, 256), "u4", "any"), rows, attr=attr)
    weights = {name: filled(engine, pd.args[name], 1) for name in ("weights", "weights_scales")}
    for m in range(1, 41):
        args = {name: filled(engine, MemoryDesc((m, 256), "f16"), 1) for name in ("src", "dst")}
        yield pd, args | weights, 256


def static_batches(engine):
    """A primitive for each M. The 4-bit dst goes through the stream's scratchpad."""
    for m in range(1, 161):
        pd = matmul_desc(engine, m, 2, 4, dst="u4", impl="ref")
        yield pd, arguments(pd), 2


def runtime_shapes(engine):
    pd = matmul_desc(engine, *[dnn.RUNTIME] * 3, impl="ref")
    for m, k, n in itertools.product(range(1, 7), range(1, 11), range(1, 6)):
        descs = {"src": (m, k), "weights": (k, n), "dst": (m, n)}
        yield pd, {name: filled(engine, MemoryDesc(d, "f32"), 1) for name, d in descs.items()}, k


def serve(engine, stream, shapes, turn):
    """A shape is bound anew, given a new dst, or checked, each in one turn of ten."""
    events = None
    for index, (pd, args, expected) in enumerate(shapes, turn):
        if index % 10 == 0:
            events = [pd.create().bind(**args)(stream)]
            continue
        if index % 10 == 1:
            args["dst"] = filled(engine, args["dst"].desc, 0)
        pd.create().execute(stream, events, **args)
        events = None
        if index % 10 == 1:
            assert np.all(args["dst"].numpy() == expected), pd
    stream.wait()


def usage():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident_bytes": pages * resource.getpagesize(),
        "python_objects": len(gc.get_objects()),
        "live_buffers": len(Storage._by_allocation),
    }


def soak(turns, warm_up):
    engine = dnn.Engine()
    shapes = [*int4_batches(engine), *static_batches(engine), *runtime_shapes(engine)]
    stream = dnn.Stream(engine)
    for turn in range(-warm_up, turns):
        if turn == 0:
            before, built, allocated = usage(), engine.programs_built, engine.buffers_allocated
        serve(engine, stream, shapes, turn)
    report = {name: value - before[name] for name, value in usage().items()}
    report["programs"] = engine.programs_built - built
    report["buffers_of_the_library"] = (
        engine.buffers_allocated - allocated - turns * len(shapes) // 10
    )
    print(json.dumps({"shapes": len(shapes), "executions": turns * len(shapes), "growth": report}))
