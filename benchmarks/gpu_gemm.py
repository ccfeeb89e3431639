"""Measures dnnpy's gemm on an NVIDIA GPU, beside PyTorch and the card's two ceilings.

    python benchmarks/gpu_gemm.py --out results

It checks each result against float64, prints Markdown tables, and writes them to the folder with
the raw figures and a plot of speed-up against M. It needs a CUDA build of torch. With
DNNPY_RUNTIME=opencl it runs under that runtime.
"""

import argparse
import functools
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from _gpu_cases import Dense, Int4Layer
from _gpu_report import plot, tables
from _timing import in_turns, time_plain_read

import dnnpy as dnn

LAYERS = ("4096x4096", "4096x14336", "14336x4096", "8192x28672")
TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
FUSED_TOKENS = (1, 64, 4096)
_ROUNDS = 7
_TOLERATED_ERROR = 4
"""In roundings to dst's type; see `worst_error`."""


def _scaled_mm(**options):
    one = torch.ones((), device="cuda")
    return lambda a, b: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, **options)


_CUBE = (4096, 4096, 4096)
_FP8 = (_CUBE, "f8_e4m3", "bf16", True)
_CUBLAS = ("cuBLAS", lambda: torch.matmul)
_FAST_SCALED_MM = ("_scaled_mm, fast_accum", lambda: _scaled_mm(use_fast_accum=True))
DENSE = {
    "f16 4096³": ((_CUBE, "f16"), {}, _CUBLAS),
    "bf16 4096³": ((_CUBE, "bf16", None, True), {}, _CUBLAS),
    "bf16 4096³, fused": ((_CUBE, "bf16", None, True), {"fused": True}, _CUBLAS),
    "bf16 4096³, mma.sync": ((_CUBE, "bf16", None, True), {"impl": "mma"}, _CUBLAS),
    "f16 8192³": (((8192,) * 3, "f16"), {}, _CUBLAS),
    "bf16 8192³": (((8192,) * 3, "bf16", None, True), {}, _CUBLAS),
    "bf16 1024³": (((1024,) * 3, "bf16", None, True), {}, _CUBLAS),
    "bf16 1 x 4096 x 14336": (((1, 4096, 14336), "bf16", None, True), {}, _CUBLAS),
    "bf16 128 x 4096 x 4096": (((128, 4096, 4096), "bf16", None, True), {}, _CUBLAS),
    "s8 4096³": ((_CUBE, "s8", "s32", True), {}, ("_int_mm", lambda: torch._int_mm)),
    "s8 4096³, row-major weights": ((_CUBE, "s8", "s32"), {}, ("_int_mm", lambda: torch._int_mm)),
    "fp8 4096³": (_FP8, {}, ("_scaled_mm", _scaled_mm)),
    "fp8 4096³, relaxed": (_FP8, {"accumulation": "relaxed"}, ("_scaled_mm", _scaled_mm)),
    "fp8 4096³, any": (_FP8, {"accumulation": "any"}, _FAST_SCALED_MM),
    "attention, Q Kᵀ": (((32, 2048, 128, 2048), "f16", None, True), {}, ("bmm", lambda: torch.bmm)),
    "attention, P V": (((32, 2048, 2048, 128), "f16"), {}, ("bmm", lambda: torch.bmm)),
}


def _layer(text):
    k, n = map(int, text.lower().split("x"))
    return k, n


@functools.cache
def _engine():
    return dnn.Engine("gpu", runtime=os.environ.get("DNNPY_RUNTIME", "cuda"))


def _compile(describe):
    describe(_engine()).create()


def compile_ahead(options):
    """Fills the disk cache from many processes, which is much faster than one by one.

    Call it before anything has started OpenCL or CUDA, which a fork would not survive.
    """
    jobs = [
        functools.partial(Int4Layer.descriptor, m=m, k=k, n=n, dtype=options.dtype, fused=fused)
        for k, n in options.layers
        for m in options.tokens
        for fused in (False, True)[: 1 + (m in FUSED_TOKENS)]
    ]
    jobs += [functools.partial(_dense_descriptor, name) for name in options.dense]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        list(pool.map(_compile, jobs))


def _dense_descriptor(name, engine):
    shape, modes, _ = DENSE[name]
    return Dense.descriptor(engine, *shape, **modes)


def measure_int4(stream, k, n, tokens, dtype):
    layer = Int4Layer(stream, k, n, dtype)
    read = time_plain_read(stream, layer.nbytes)
    for m in tokens:
        ours = layer.prepare(m)
        timers = {"time": ours.pop("timer"), "cublas": layer.cublas(m)}
        if m <= 16:
            timers["torch_int4"] = layer.torch_int4(m)
        if m in FUSED_TOKENS:
            fused = layer.prepare(m, fused=True)
            timers["fused"], ours["error"] = fused["timer"], max(ours["error"], fused["error"])
        times = dict(zip(timers, in_turns(timers.values(), _ROUNDS), strict=True))
        yield {"k": k, "n": n, "m": m, "bytes": layer.nbytes, "read": read, **ours, **times}


def measure_dense(stream, name):
    shape, modes, (peer, multiply) = DENSE[name]
    case = Dense(stream, *shape)
    ours = case.prepare(**modes)
    time, peer_time = in_turns([ours.pop("timer"), case.peer(multiply())], _ROUNDS)
    return {
        "name": name,
        "dims": shape[0],
        "peer": peer,
        **ours,
        "time": time,
        "peer_time": peer_time,
    }


def measure_all(options):
    stream = dnn.Stream(_engine())
    results = {"device": stream.engine.device.name, "torch": torch.__version__}
    results["read_rate"] = 2**30 / time_plain_read(stream, 2**30) * 1e6
    results["int4"], results["dense"] = [], []
    for k, n in options.layers:
        for row in measure_int4(stream, k, n, options.tokens, options.dtype):
            print(row, file=sys.stderr)
            results["int4"].append(row)
    for name in options.dense:
        results["dense"].append(measure_dense(stream, name))
        print(results["dense"][-1], file=sys.stderr)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--layers", type=_layer, nargs="*", default=[*map(_layer, LAYERS)])
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--dtype", choices=("f16", "bf16"), default="f16", help="of u4's tokens")
    parser.add_argument("--dense", choices=DENSE, nargs="*", default=DENSE, metavar="NAME")
    parser.add_argument("--compile-only", action="store_true", help="only fill the disk cache")
    options = parser.parse_args()
    compile_ahead(options)
    if options.compile_only:
        return 0
    results = measure_all(options)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "gpu_gemm.json").write_text(json.dumps(results, indent=1))
    (options.out / "gpu_gemm.md").write_text(tables(results), "utf-8")
    print(tables(results))
    wrong = [r for r in results["int4"] + results["dense"] if r["error"] > _TOLERATED_ERROR]
    for row in wrong:
        print("WRONG:", row)
    plot(results, options.out / "speedup.svg")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
