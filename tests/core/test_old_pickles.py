"""Values that a release pickled, under the module names that it had. Never regenerate the file."""

import pickle

import numpy as np
from runtime_harness import DATA

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc, Quant
from dnnpy.post_ops import Binary, Eltwise, Prelu, Select, Sum


def test_they_open_whole_and_work(engine):
    *values, consumer, error = pickle.loads((DATA / "values-7e1d5eb.pickle").read_bytes())
    blocked = MemoryDesc((2, 20, 3, 3), "bf16", "nChw16c")
    attr = dnn.Attr(
        scales={"weights": Quant(3, (128, 1), "f16")},
        zero_points={"weights": Quant(3, (128, 1), "u4")},
        post_ops=[
            Eltwise("swish", 1),
            Binary("mul", blocked),
            Sum(0.5),
            Prelu(2),
            Select(blocked, blocked),
        ],
        fpmath="bf16",
    )
    expected = [
        blocked,
        blocked.submemory((1, 4, 3, 3), (1, 16, 0, 0)),
        MemoryDesc((RUNTIME, 64), "u4", "any"),
        dnn.DType.f8_e4m3,
        RUNTIME,
        attr,
        dnn.Tuned("problem", "tile", 1.0, 2.0),
    ]
    assert values == expected == pickle.loads(pickle.dumps(values))
    assert [*map(hash, values)] == [*map(hash, expected)] and repr(values) == repr(expected)
    assert (type(consumer), type(error)) == (dnn.consumers.Output, dnn.InvalidArguments)
    assert (dnn.Memory.from_numpy(engine, np.ones(blocked.dims), values[0]).numpy() == 1).all()
