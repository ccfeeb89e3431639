"""The warning for a large problem on a far slower kernel."""

import attrs
import ptxas
import pytest
from nvidia_cases import quantized

import dnnpy as dnn
from dnnpy import RUNTIME, Attr
from dnnpy import MemoryDesc as Desc
from dnnpy._core import errors
from dnnpy._core.device_facts import DeviceFacts
from dnnpy.primitives import gemm
from dnnpy.primitives.base.descriptor import lowerings_of, with_facts

pytestmark = pytest.mark.filterwarnings("error::dnnpy.PerformanceWarning")

H100 = ptxas.nvidia_facts(90)


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(errors, "_warned", {})


def product(m, types, size=4096):
    dims = (m, size), (size, size), (m, size)
    return dict(zip(("src", "weights", "dst"), map(Desc, dims, types.split(":")), strict=True))


def kernel_on(facts, pd):
    lowering = lowerings_of(with_facts(pd, facts))[0]
    lowering.warn_if_slow(lowering.selection, lowering.folded)
    return lowering.impl


def test_a_gemm_that_tensor_cores_refuse_warns_once(engine):
    pd = dnn.MatmulDesc(engine, **product(2048, "f16:f32:f16"))
    reason = "generic:gemm:tiled, far slower .*wgmma: tensor cores do not multiply f16 by f32"
    with pytest.warns(dnn.PerformanceWarning, match=reason) as caught:
        kernel_on(H100, pd)
    assert [warning.filename for warning in caught] == [__file__]
    kernel_on(H100, dnn.MatmulDesc(engine, **product(1024, "f16:f32:f16")))


def test_attention_that_tensor_cores_refuse_warns(engine):
    heads = Desc((1, 8, 2048, 520), "f16")
    with pytest.warns(dnn.PerformanceWarning, match="a large sdpa runs on generic.*520"):
        kernel_on(H100, dnn.AttentionDesc(engine, heads, heads, heads, heads))


@pytest.mark.parametrize(
    ("facts", "problem"),
    [
        (H100, quantized(2048, 4096, 4096)),
        (H100, product(2048, "f32:f32:f32")),
        (H100, product(2048, "f32:f32:f32") | {"attr": Attr(fpmath="tf32")}),
        (H100, product(1, "f16:f32:f16", 2**15)),
        (H100, product(256, "f16:f32:f16", 256)),
        (H100, product(RUNTIME, "f16:f32:f16")),
        (H100, product(2048, "f16:f16:f16") | {"impl": "ref"}),
        (attrs.evolve(H100, nvidia_sm=75), product(2048, "f16:f16:f16")),
        (DeviceFacts(name="Radeon", kind="gpu"), product(2048, "f16:f16:f16")),
    ],
)
def test_no_warning_where_nothing_is_lost_or_it_was_asked_for(engine, facts, problem):
    kernel_on(facts, dnn.MatmulDesc(engine, **problem))
    assert not errors._warned


def test_no_warning_for_kernels_that_were_turned_off(engine, monkeypatch):
    monkeypatch.setenv("DNNPY_SKIP_IMPL", "nvidia")
    pd = dnn.MatmulDesc(engine, **product(2048, "f16:f16:f16"))
    assert kernel_on(H100, pd) == "generic:gemm:tiled"


def test_a_large_gemm_on_the_reference_warns_even_in_f32(engine, monkeypatch):
    monkeypatch.setattr(gemm, "GEMM", gemm.GEMM[-2:])
    cramped = DeviceFacts(name="cramped", kind="gpu", local_memory=16)
    pd = dnn.MatmulDesc(engine, **product(9, "f32:f32:f32", 3001))
    with pytest.warns(dnn.PerformanceWarning, match="generic:gemm:ref.*no tile fits"):
        kernel_on(cramped, pd)


def test_create_warns_and_a_filter_can_make_that_an_error(engine):
    if engine.kind != "cpu":
        pytest.skip("which kernels refuse s32 depends on the GPU")
    pd = dnn.MatmulDesc(engine, **product(2048, "s32:s32:s32", 1024))
    for _ in range(2):
        with pytest.raises(dnn.PerformanceWarning, match="cpu:gemm:blocked: src is s32"):
            pd.create()


def test_with_a_runtime_m_the_first_large_call_warns(engine):
    if engine.kind != "cpu":
        pytest.skip("which kernels refuse s32 depends on the GPU")
    layer = dnn.MatmulDesc(engine, **product(RUNTIME, "s32:s32:s32", 1024)).create_lazily()

    def bind(m):
        descs = product(m, "s32:s32:s32", 1024)
        layer.bind(**{name: dnn.Memory(engine, desc) for name, desc in descs.items()})

    bind(1000)
    with pytest.warns(dnn.PerformanceWarning):
        bind(1024)
    bind(2048)
