"""One layer from a token to a long prompt: every kernel at every batch, and no build on the way."""

import re

import numpy as np
import pytest
from fc_harness import check_fc, typed_layer
from harness import Guarded, assert_within, dequantized, gemm_error, random_arguments
from runtime_harness import run_python

import dnnpy as dnn
from dnnpy import RUNTIME, Memory
from dnnpy._codegen.problem import ROW_BUCKETS
from dnnpy.primitives.gemm import GEMM

BATCHES = (1, 7, 240, 241, 300)
FEATURES = ((151, 45), (152, 40), (192, 72))
"""IC and OC, most ragged first. Some kernels need rows on 16 bytes, or whole groups."""


@pytest.mark.parametrize("name", ["dense", "half", "int8", "int4"])
@pytest.mark.parametrize("impl", [kernel.name for kernel in GEMM])
def test_every_kernel_at_every_batch(engine, stream, rng, impl, name):
    accepted = [f for f in FEATURES if impl in typed_layer(engine, name, RUNTIME, *f).impls]
    if not accepted:
        assert not impl.startswith("generic:")
        pytest.skip("the kernel is not for this device or these types")
    for batch in BATCHES:
        pd = typed_layer(engine, name, batch, *accepted[0], impl)
        assert pd.impl == impl
        check_fc(pd, stream, rng)


def announced_kernel(pd, batch):
    """What explain() says will run. It names the top of each range in which the kernel changes."""
    picks = re.findall(r"chose (\S+)(?: as M nears (\d+))?", pd.explain())
    own_top = next(rows for rows in ROW_BUCKETS if batch <= rows)
    return next(name for name, top in reversed(picks) if int(top or 0) <= own_top)


@pytest.mark.parametrize(("impl", "outputs"), [(None, 2056), ("generic", 72)])
def test_batches_1_to_300_build_nothing_after_create(engine, stream, rng, caplog, impl, outputs):
    """The layer is wide enough for its kernel to change on the way, on Hopper too."""
    pd = typed_layer(engine, "int4", RUNTIME, 256, outputs, impl)
    longest = typed_layer(engine, "int4", 300, 256, outputs, impl).args
    values = random_arguments(rng, longest)
    args = {name: Memory.from_numpy(engine, values[name], desc) for name, desc in longest.items()}
    src, weights = values["src"], dequantized(values, pd.attr, "weights").T
    exact, error = src @ weights + values["bias"], gemm_error(src, weights, "f16", pd.attr)

    primitive = pd.create()
    built, picked = engine.programs_built, set()
    dnn.set_verbose("profile_exec")
    try:
        for batch in range(1, 301):
            dst = Guarded(engine, dnn.MemoryDesc((batch, outputs), "f16"))
            rows = {"src": args["src"].submemory((batch, 256), (0, 0)), "dst": dst.memory}
            primitive.execute(stream, **args | rows)
            result = dst.memory.numpy().astype(np.float64)
            assert_within(result, exact[:batch], error[:batch], values, pd.attr, "f16")
            dst.check_surroundings(result)
            picked.add(kernel := announced_kernel(pd, batch))
            assert re.search(
                f",exec,.*,{kernel},.*,mb{batch}ic256oc{outputs},", caplog.messages[-1]
            )
    finally:
        dnn.set_verbose("error")
    assert engine.programs_built == built
    assert len(picked) > 1


def test_a_new_process_with_the_blob_compiles_nothing(engine, tmp_path):
    blob = tmp_path / "layer.blob"
    blob.write_bytes(typed_layer(engine, "int4", RUNTIME, 256, 72).create().cache_blob())
    code = f"""
        from fc_harness import check_fc, typed_layer
        engine = dnn.Engine()
        pd = typed_layer(engine, "int4", dnn.RUNTIME, 256, 72)
        pd.create(cache_blob=open({str(blob)!r}, "rb").read())
        for batch in {BATCHES}:
            descs = typed_layer(engine, "int4", batch, 256, 72).args
            check_fc(pd, dnn.Stream(engine), np.random.default_rng(0), descs)
        print(engine.programs_compiled, engine.programs_built > 0)
    """
    assert run_python(code, DNNPY_DISK_CACHE=0) == "0 True"
