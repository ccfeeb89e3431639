"""The tensor-core attention: dispatched and assembled anywhere, and run on a GPU or simulated."""

import re

import attrs
import ptxas
import pytest
from attention_harness import (
    ALL_OPTIONS,
    CASES,
    cache_scales,
    check_attention,
    problem,
    with_runtime_extents,
)

import dnnpy as dnn
from dnnpy.primitives.base.descriptor import lowerings_of, with_facts

RUN = {
    "two row blocks": problem(67, 130, (4, 1), 128, "bf16", batch=1, causal=True, lse=True),
    "paged window": problem(
        150, 250, (2, 2), 64, "f16", page=16, ragged=True, lengths=True, causal=True, window=140
    ),
    "split prefill": problem(9, 1100, (3, 1), 96, "f16", batch=1, value_size=48, sinks=True),
    "wide heads": problem(40, 90, (2, 1), 256, "bf16", batch=1, causal="top_left", softcap=4.0),
    "transposed": problem(20, 50, (1, 1), 16, "f16", "abdc", mask=("qk", "u8")),
    "s8 ragged": problem(
        25, 70, (6, 2), 80, "f16:s8", page=24, causal=True, scale=-0.1, mask=("bqk", "f16"),
        attr=cache_scales(0b111), **ALL_OPTIONS,
    ),
} | {name: CASES[name] for name in ("decode", "fp8 decode")}  # fmt: skip


def llama(queries, keys, size=128, types="bf16", **options):
    return problem(queries, keys, (32, 8), size, types, causal=True, **options)


def lowered(engine, sm, arguments):
    return lowerings_of(with_facts(dnn.AttentionDesc(engine, **arguments), ptxas.nvidia_facts(sm)))[
        0
    ]


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("setup", "name"),
    [
        (setup, name)
        for setup in ("sm_75", "sm_80-opencl", "sm_86", "sm_90", "sm_90-cuda12.8")
        for name in RUN
        if setup != "sm_75" or RUN[name]["query"].dtype == "f16"
    ],
)
def test_against_float64(nvidia, rng, monkeypatch, name):
    """The facts say two multiprocessors, so that small problems get the large tiles."""
    engine, backend = nvidia.engine, nvidia.engine._backend
    monkeypatch.setattr(backend, "facts", attrs.evolve(backend.facts, compute_units=2))
    impls = [impl for impl in dnn.AttentionDesc(engine, **RUN[name]).impls if "nvidia" in impl]
    assert impls
    for impl in impls:
        pd = dnn.AttentionDesc(engine, **RUN[name], impl=impl)
        assert pd.create().impl == impl
        check_attention(pd, nvidia, rng, RUN[name])


@pytest.mark.parametrize(("sm", "prefill"), [(80, "mma"), (89, "mma"), (90, "wgmma")])
def test_few_queries_decode_and_more_take_tiles(engine, sm, prefill):
    picks = [lowered(engine, sm, llama(queries, 4096)).impl for queries in (1, 4, 2048)]
    assert picks == [f"nvidia:sdpa:{name}" for name in ("mma_decode", "mma_decode", prefill)]


def test_f32_stays_off_the_tensor_cores(engine):
    explanation = "\n".join(lowered(engine, 90, llama(2048, 2048, types="f32")).explanation())
    assert "query is f32, not f16 or bf16" in explanation
    assert "chose generic:sdpa:tiled" in explanation


PAGED = {"page": 16, "lengths": True}
ASSEMBLED = {
    "prefill 64": (80, llama(2048, 2048, 64, "f16")),
    "prefill 80": (89, llama(2048, 2048, 80)),
    "prefill 96": (90, llama(2048, 2048, 96)),
    "prefill 128": (90, llama(2048, 2048)),
    "prefill 256": (90, llama(2048, 2048, 256)),
    "masked": (90, llama(2048, 2048, mask=("bqk", "u8"))),
    "s8 prefill": (90, llama(2048, 2048, types="f16:s8", attr=cache_scales(0b111))),
    "serving": (90, llama(2048, 2048, ragged=True, **PAGED)),
    "everything": (80, CASES["everything"]),
    "decode": (90, with_runtime_extents(llama(1, 4096, **PAGED))),
    "decode s8": (80, llama(1, 4096, types="f16:s8", attr=cache_scales(0b111), **PAGED)),
    "decode fp8": (90, llama(1, 4096, types="bf16:f8_e4m3", attr=cache_scales(0))),
}


@pytest.mark.skipif(not ptxas.IS_AVAILABLE, reason="needs clang-15, libclc-15 and ptxas")
@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", ASSEMBLED)
def test_assembles_without_spills(engine, name, tmp_path):
    sm, arguments = ASSEMBLED[name]
    lowering = lowered(engine, sm, arguments)
    assert lowering.impl.startswith("nvidia")
    (text,) = set(ptxas.programs(lowering))
    report = ptxas.assemble(text, sm, tmp_path)
    assert "serialized" not in report
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}, report
