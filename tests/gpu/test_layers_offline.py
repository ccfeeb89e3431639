"""The kernels of pooling, resampling, norms and reductions assemble for an H100, in registers."""

from functools import partial

import ptxas
import pytest

import dnnpy as dnn
from dnnpy import RUNTIME
from dnnpy import MemoryDesc as Desc
from dnnpy.primitives.base.descriptor import lowerings_of, with_facts

pytestmark = pytest.mark.skipif(not ptxas.IS_AVAILABLE, reason="clang or ptxas is not installed")


def cases():
    row, rows = Desc((768,), "f32"), Desc((RUNTIME, 768), "bf16")
    yield partial(dnn.LayerNormDesc, src=rows, weights=row, bias=row)
    for tag in ("nhwc", "nchw"):
        image, half, point = (
            Desc((RUNTIME, 768, side, side), "bf16", tag) for side in (112, 56, 1)
        )
        yield partial(
            dnn.PoolingDesc, alg="max", src=image, dst=half, kernel=3, strides=2, padding=1
        )
        yield partial(dnn.ResamplingDesc, alg="linear", src=half, dst=image)
        yield partial(dnn.ReductionDesc, alg="mean", src=image, dst=point)
        yield partial(dnn.GroupNormDesc, src=image, weights=row, bias=row, groups=64)


@pytest.mark.parametrize("describe", [*cases()])
def test_no_spills(engine, describe, tmp_path):
    [lowering] = lowerings_of(with_facts(describe(engine), ptxas.nvidia_facts(90)))
    assert lowering.impl.endswith((":group", ":vector"))
    for text in set(ptxas.programs(lowering)):
        report = ptxas.assemble(text, 90, tmp_path)
        clean = " 0 bytes stack frame, 0 bytes spill stores"
        assert report.count(clean) == report.count("stack frame") > 0, report
