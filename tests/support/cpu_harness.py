"""What the tests of the CPU's gemm kernels share."""

import attrs

import dnnpy as dnn
from dnnpy import Attr, Quant
from dnnpy import MemoryDesc as Desc


def older_cpu(stream, **facts):
    """A stream on the same device, whose kernels use fewer of its instructions."""
    engine = dnn.Engine.from_context(stream.engine.context)
    engine._backend.facts = attrs.evolve(engine._backend.facts, **facts)
    return dnn.Stream(engine)


def quantized(groups=(32, 1), scales="f16", zero_points="u4", mask=0b11, **more):
    def on_weights(dtype):
        return {"weights": Quant(mask=mask, groups=groups, dtype=dtype)} if dtype else {}

    return Attr(scales=on_weights(scales), zero_points=on_weights(zero_points), **more)


def describe(stream, shape, types, tag="any", attr=None, impl=None, src_tag=None):
    m, k, n = shape
    src, weights, dst = types.split(":")
    descs = Desc((m, k), src, src_tag), Desc((k, n), weights, tag), Desc((m, n), dst)
    return dnn.MatmulDesc(stream.engine, *descs, attr=attr, impl=impl)
