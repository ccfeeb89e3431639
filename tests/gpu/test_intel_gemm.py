"""The sub-group gemms: dispatched and compiled for Intel GPUs, and run wherever they can be."""

import attrs
import numpy as np
import ocloc
import pytest
from fc_harness import check_fc, typed_layer
from harness import check_matmul, execute

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, MemoryDesc, Quant
from dnnpy.post_ops import Binary

TILED, SLM = "intel:gemm:tiled", "intel:gemm:slm"


@pytest.fixture
def intel(engine):
    if "cl_intel_subgroups" not in engine._backend.facts.extensions:
        pytest.skip("the device lacks Intel's sub-groups")
    return engine


@pytest.mark.parametrize(
    ("name", "impl", "shape", "tags"),
    [
        ("half", TILED, (3, 1061, 33), (None, "any")),
        ("half", SLM, (70, 67, 5), ("ba", "ab")),
        ("int4", TILED, (2, 1024, 64), (None, "any")),
        ("int4", TILED, (1, 37, 19), (None, "ba")),
        ("odd groups", TILED, (4, 301, 40), (None, "any")),
        ("odd groups", SLM, (9, 70, 40), (None, "any")),
        ("odd zero points", TILED, (1, 520, 20), (None, "any")),
        ("exact", TILED, (5, 531, 40), (None, "any")),
        ("exact", SLM, (66, 100, 40), (None, "any")),
        ("integer groups", TILED, (6, 288, 40), (None, "any")),
        ("fp4", TILED, (1, 96, 40), (None, "any")),
    ],
)
def test_types_groups_layouts_and_split_k(intel, stream, rng, name, impl, shape, tags):
    check_fc(typed_layer(intel, name, *shape, impl, tags), stream, rng)


def test_misaligned_buffers(intel, stream, rng):
    check_fc(typed_layer(intel, "int4", 1, 150, 45, TILED), stream, rng, misalign=1)


@pytest.mark.parametrize("impl", [TILED, SLM])
def test_batched_weights(intel, stream, rng, impl):
    src, dst = MemoryDesc((2, 3, 4, 48), "f32"), MemoryDesc((2, 3, 4, 35), "f32")
    attr = Attr(
        scales={"weights": Quant(mask=0b1110, groups=(16, 1))},
        post_ops=[Binary("mul", MemoryDesc((2, 1, 4, 1), "f32"))],
    )
    weights = MemoryDesc((1, 3, 48, 35), "s4", "any")
    check_matmul(dnn.MatmulDesc(intel, src, weights, dst, attr=attr, impl=impl), stream, rng)


def test_an_infinite_last_weight_stays_infinite(intel, stream):
    values = {"src": np.ones((1, 150)), "weights": np.ones((45, 150)), "dst": np.zeros((1, 45))}
    values["weights"][:, -1] = np.inf
    pd = typed_layer(intel, "dense", 1, 150, 45, TILED)
    assert np.isposinf(execute(pd, stream, {**values, "bias": np.zeros(45)})["dst"]).all()


def test_one_primitive_picks_a_kernel_for_each_batch(intel, stream, rng, caplog):
    as_gpu = ocloc.pretend(intel, attrs.evolve(intel._backend.facts, kind="gpu"))
    pd = typed_layer(as_gpu, "int4", RUNTIME, 150, 45, "intel")
    pd.create()
    built = intel.programs_built
    dnn.set_verbose("profile_exec")
    try:
        for batch, impl in ((1, TILED), (3, TILED), (100, TILED), (241, SLM)):
            src, dst = MemoryDesc((batch, 150), "f16"), MemoryDesc((batch, 45), "f16")
            check_fc(pd, stream, rng, {"src": src, "dst": dst})
            assert f"inner_product,{impl}," in caplog.messages[-1]
    finally:
        dnn.set_verbose("error")
    assert intel.programs_built == built


def test_cpu_kernels_rank_higher_on_a_cpu(engine):
    facts = attrs.evolve(ocloc.GPUS["tgllp"], kind="cpu")
    impls = typed_layer(ocloc.pretend(engine, facts), "int4", 300, 256, 64).impls
    assert impls[0].startswith("cpu:")
    assert {TILED, SLM} <= set(impls)


@pytest.mark.parametrize(
    ("name", "batch", "changes", "expected"),
    [
        ("int4", 1, {}, TILED),
        ("int4", 240, {}, TILED),
        ("int4", 241, {}, SLM),
        ("int8", 241, {}, TILED),
        ("int4", 241, {"local_memory": 4096}, TILED),
        ("int4", 241, {"max_work_group": 64}, TILED),
    ],
)
def test_dispatch_on_a_gpu(engine, name, batch, changes, expected):
    gpu = ocloc.pretend(engine, attrs.evolve(ocloc.GPUS["tgllp"], **changes))
    pd = typed_layer(gpu, name, batch, 4096, 4096)
    assert pd.impl == expected
    assert pd.args["weights"] == typed_layer(gpu, name, 1, 4096, 4096).args["weights"]


def test_a_device_without_sub_groups_is_refused(engine):
    gpu = ocloc.pretend(engine, attrs.evolve(ocloc.GPUS["dg2"], extensions=frozenset()))
    with pytest.raises(dnn.Unimplemented, match="dg2 lacks cl_intel_subgroups"):
        typed_layer(gpu, "int4", 1, 64, 64, "intel")


@pytest.mark.parametrize(("inputs", "uses_blocks"), [(150, True), (151, False)])
def test_block_reads_need_rows_on_four_bytes(engine, inputs, uses_blocks):
    """The CPU runtime forgives a misaligned block read, so running cannot show this."""
    pd = typed_layer(ocloc.pretend(engine, ocloc.GPUS["tgllp"]), "half", 8, inputs, 64)
    (text,) = ocloc.program_texts(pd)
    assert f"#define SRC_BLOCKS {uses_blocks:d}" in text.source


@ocloc.needs_ocloc
@pytest.mark.parametrize("device", ocloc.GPUS)
@pytest.mark.parametrize(
    ("name", "batch", "inputs", "outputs"),
    [
        ("int4", 1, 4096, 4096),
        ("int4", 8, 4096, 4096),
        ("int4", 241, 4096, 4096),
        ("dense", 300, 4099, 1001),
        ("int8", 300, 4098, 1001),
        ("odd groups", 300, 4099, 1001),
        ("integer groups", 300, 4096, 4096),
    ],
)
@pytest.mark.sampled(4)
def test_compiles_without_spills(engine, device, name, batch, inputs, outputs):
    facts = attrs.evolve(ocloc.GPUS[device], least_subgroup=0)  # which turns XMX away
    pd = typed_layer(ocloc.pretend(engine, facts), name, batch, inputs, outputs)
    assert pd.impl.startswith("intel:")
    ocloc.check_compiles_without_spills(pd)


@ocloc.needs_ocloc
def test_a_spill_is_noticed():
    source = """
    __attribute__((intel_reqd_sub_group_size(16))) kernel void crowded(global float* a, int n) {
        float16 x[5];
        for (int i = 0; i < 5; i++) x[i] = vload16(get_global_id(0) + i * n, a);
        for (int j = 0; j < n; j++)
            for (int i = 0; i < 5; i++) x[i] = x[i] * a[j] + x[(i + 1) % 5];
        for (int i = 0; i < 5; i++) vstore16(x[i], get_global_id(0) + i * n, a);
    }"""
    assert ocloc.spilled_bytes(ocloc.assembly(source, "tgllp")) > 0
