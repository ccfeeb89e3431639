"""What dispatch chooses for a model's layers assembles for every NVIDIA GPU, and fits it."""

import re
from functools import partial

import attention_harness
import convolution_harness as convolutions
import ptxas
import pytest
from grouped_harness import grouped
from nvidia_cases import blocks, dense, fp8_blocks, gated, quantized, w4a8

import dnnpy as dnn
from dnnpy._runtime.cuda.ptx import dynamic_shared_bytes
from dnnpy.primitives.base.descriptor import lowerings_of, with_facts

pytestmark = pytest.mark.skipif(not ptxas.IS_AVAILABLE, reason="needs clang-15, libclc-15, ptxas")
K, N = 4096, 14336


def matmul(problem):
    return partial(dnn.MatmulDesc, **problem)


def convolution(channels, side, kernel, types="f16:f16:f16", **options):
    sizes = (side, side), (kernel, kernel)
    options |= {"padding": kernel // 2, "bias": True}
    kind, arguments = convolutions.problem(
        dnn.ConvolutionDesc, 64, channels, *sizes, types, **options
    )
    return partial(kind, **arguments)


def attention(queries, **options):
    problem = attention_harness.problem(queries, 2048, (32, 8), 128, "f16", causal=True, **options)
    return partial(dnn.AttentionDesc, **problem)


def packed(m, **options):
    return quantized(m, K, N, tag="any", **options)


LAYERS = {
    **{f"u4 {m}": matmul(packed(m)) for m in (1, 16, 32, 128, 4096)},
    **{f"f16 {m}": matmul(dense(m, K, N, tags=(None, "any", None))) for m in (1, 64, 4096)},
    **{f"w4a8 {m}": matmul(w4a8(m, K, N)) for m in (8, 2048)},
    **{f"nvfp4 {m}": matmul(blocks(m, K, N, "f16", "nvfp4")) for m in (16, 2048)},
    **{f"q2_k {m}": matmul(blocks(m, K, N, "f16", "q2_k")) for m in (1, 16)},
    "q4_k": matmul(blocks(1, K, N, "f16", "q4_k")),
    "u4 gated": matmul(gated(packed(512, group=32))),
    "s8": matmul(dense(2048, K, N, "s8:s8:s32", (None, "any", None))),
    "fp8": matmul(fp8_blocks(12, K, N)),
    "experts": partial(dnn.GroupedMatmulDesc, **grouped(4096, 8, K, N, "f16:u4:f16", group=128)),
    "3x3": convolution((128, 128), 28, 3),
    "3x3 s8": convolution((256, 256), 14, 3, "s8:s8:s8", scales={"dst": dnn.Quant()}),
    "stem": convolution((3, 64), 224, 7, strides=2),
    "prefill": attention(2048),
    "paged decode": attention(1, page=16, lengths=True),
}
TARGETS = [
    *((sm, *setup) for sm in ptxas.CARDS for setup in ((12, "opencl"), (13, "cuda"))),
    (90, 12, "cuda"),
    (90, 13, "opencl"),
]


@pytest.mark.sampled(24)
@pytest.mark.parametrize(
    ("facts", "layer"),
    [
        pytest.param(
            ptxas.nvidia_facts(sm, (cuda, 8 * (cuda == 12)), runtime),
            LAYERS[name],
            id=f"sm_{sm}-ptxas{cuda}-{runtime}-{name}",
        )
        for name in LAYERS
        for sm, cuda, runtime in TARGETS
        if name != "fp8" or sm >= 89
    ],
)
def test_tensor_cores_fit_without_spills(engine, facts, layer, tmp_path):
    [lowering] = lowerings_of(with_facts(layer(engine), facts))
    assert lowering.impl.startswith("nvidia"), "\n".join(lowering.explanation())
    texts = ptxas.programs(lowering)
    text = texts[-1]
    # The stem's operands are padded first, each by a program of its own.
    assert len(set(texts)) == (3 if layer is LAYERS["stem"] else 1)
    ptx = ptxas.compile_to_ptx(text, facts)
    assert re.search(rb"mma\.sync\.aligned|wgmma\.mma_async", ptx)
    for each in set(texts):
        report = ptxas.assemble(each, facts, tmp_path, for_cuda=bool(facts.dynamic_shared))
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
        assert "serialized" not in report
    # The assembler itself refuses too much static memory.
    for entry in re.findall(r"\.entry (\w+)", ptx.decode()):
        assert dynamic_shared_bytes(ptx, entry) <= facts.dynamic_shared
