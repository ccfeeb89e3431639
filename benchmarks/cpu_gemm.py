"""dnnpy's CPU gemm beside its peers, with every result checked against float64.

    python benchmarks/cpu_gemm.py [--rounds 7] [--device cpu] [--only dense|u4|layers]

4-bit layers race OpenVINO and onnxruntime, like with like: with activations in f32, in bf16, and
quantized to int8. Dense products race numpy and PyTorch; CLBlast if it is installed; and oneDNN if
DNNPY_ONEDNN names libdnnl. Contenders take turns, so that a busy spell hits them all, and each
figure is a median over the rounds.
"""

import argparse
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable

# They would hold numpy below its speed.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import ml_dtypes
import numpy as np
import torch
from cpu_peers import Apart, Contender, Int4Layer, clblast, onednn, onnxruntime_int4, openvino_int4

import dnnpy as dnn

SMALL_LAYERS = [(576, 192), (576, 576), (576, 1536), (1536, 576)]
"""K and N in SmolLM2-135M."""
DENSE = {"f32": "f32", "bf16": "bf16", "s8": "s32"}
"""The operands' type, and the result's."""
FPMATH = {"f32": "strict", "bf16": "bf16", "int8": "s8"}
# Long enough for the last contender's threads to stop spinning.
REST_SECONDS = {"numpy": 0.2, "onnxruntime": 0.1}
# The largest error, over the root mean square of the result.
TOLERANCES = {"s8": 0, "f32": 2e-5, "bf16": 4e-2, "int8": 6e-2}


def dnnpy_contender(
    stream: dnn.Stream, pd: dnn.MatmulDesc, values: dict[str, np.ndarray]
) -> Contender:
    values = {**values, "dst": np.full(pd.args["dst"].dims, 12345)}
    args = {
        name: dnn.Memory.from_numpy(stream.engine, values[name], pd.args[name]) for name in values
    }
    call = pd.create().bind(**args)

    def run() -> None:
        call(stream)
        stream.wait()

    return Contender(run, args["dst"].numpy)


def race(
    label: str,
    expected: np.ndarray,
    tolerance: float,
    entrants: dict[str, Contender | Apart | None],
    rounds: int,
) -> None:
    contenders = {name: contender for name, contender in entrants.items() if contender}
    errors, size = {}, np.sqrt(np.mean(expected**2))
    for name, contender in contenders.items():
        error = np.abs(contender.first_result() - expected) / size
        if not error.max() <= tolerance:
            raise SystemExit(f"{label}: {name} is wrong by {error.max():.2g} of a typical value")
        errors[name] = np.sqrt(np.mean(error**2))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(contender.turn())
            time.sleep(REST_SECONDS.get(name, 0.02))
    print(label)
    for name, theirs in times.items():
        ratio = statistics.median(np.divide(theirs, times["dnnpy"]))
        figures = f"{statistics.median(theirs) * 1e3:8.3f} ms {ratio:5.2f}x"
        print(f"    {name:<32}{figures}   error {errors[name]:.1e}", flush=True)


def torch_contender(function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> Contender:
    dst = function(*tensors)
    return Contender(lambda: function(*tensors, out=dst), lambda: dst.double().numpy())


def dense(stream: dnn.Stream, types: str, size: int, rounds: int) -> None:
    """All are row-major, so every contender packs its operands in each call."""
    (dtype, dst_type), rng = types.split(":"), np.random.default_rng(0)
    if dtype == "s8":
        src, weights = rng.integers(-128, 128, (2, size, size), np.int8)
    else:
        src, weights = as_bf16(rng.standard_normal((2, size, size)))
    descs = [dnn.MemoryDesc((size, size), each) for each in (dtype, dtype, dst_type)]
    values = {"src": src, "weights": weights}
    pd = dnn.MatmulDesc(stream.engine, *descs)
    entrants = {"dnnpy": dnnpy_contender(stream, pd, values)}
    if dtype == "f32":
        dst = np.full_like(src, np.nan)
        entrants["numpy"] = Contender(lambda: np.matmul(src, weights, out=dst), lambda: dst)
        entrants |= {"CLBlast": clblast(stream.queue, src, weights), "oneDNN": onednn(src, weights)}
    elif dtype == "bf16":
        tensors = (torch.tensor(each).bfloat16() for each in (src, weights))
        entrants["torch"] = torch_contender(torch.mm, *tensors)
    else:
        entrants["torch"] = torch_contender(torch._int_mm, torch.tensor(src), torch.tensor(weights))
        attr = dnn.Attr(zero_points={"src": dnn.Quant()})
        shifted = {"src": src.astype(int) + 128, "src_zero_points": np.array([[128]])}
        unsigned = dnn.MemoryDesc((size, size), "u8")
        entrants["dnnpy, u8 with a zero point"] = dnnpy_contender(
            stream, dnn.MatmulDesc(stream.engine, unsigned, *descs[1:], attr=attr), values | shifted
        )
    expected = src.astype(np.float64) @ weights
    race(f"{dtype} {size}x{size}x{size}, {pd.impl}", expected, TOLERANCES[dtype], entrants, rounds)


def as_bf16(values: np.ndarray) -> np.ndarray:
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def int4(
    stream: dnn.Stream, rows: Iterable[int], k: int, n: int, options: argparse.Namespace
) -> None:
    rng, group = np.random.default_rng(0), math.gcd(k, options.group)
    codes, zero_points = rng.integers(0, 16, (n, k)), rng.integers(0, 16, (n, k // group))
    # Powers of two, as OpenVINO may round a dequantized weight to its scale's type.
    layer = Int4Layer(codes, 2.0 ** rng.integers(-8, -5, zero_points.shape), zero_points)
    weights = (codes - zero_points.repeat(group, 1)) * layer.scales.repeat(group, 1)
    values = {"weights": codes.T, "weights_scales": layer.scales.T}
    values["weights_zero_points"] = zero_points.T

    def ours(src: np.ndarray, fpmath: str) -> tuple[str, Contender]:
        scales, zeros = (dnn.Quant(0b11, (group, 1), dtype, tag="any") for dtype in ("f16", "u4"))
        pd = dnn.MatmulDesc(
            stream.engine,
            src=dnn.MemoryDesc(src.shape, "f32"),
            weights=dnn.MemoryDesc((k, n), "u4", "any"),
            dst=dnn.MemoryDesc((len(src), n), "f32"),
            attr=dnn.Attr({"weights": scales}, {"weights": zeros}, fpmath=fpmath),
        )
        return pd.impl, dnnpy_contender(stream, pd, {"src": src, **values})

    for m, activations in itertools.product(rows, options.activations):
        src = rng.standard_normal((m, k), np.float32)
        impl, own = ours(src, FPMATH[activations])
        entrants = {"dnnpy": own}
        if activations == "int8":
            for size in sorted({32, group}):
                entrants[f"OpenVINO, groups of {size}"] = Apart(
                    openvino_int4, src, layer, "f32", size
                )
        else:
            entrants["OpenVINO"] = Apart(openvino_int4, src, layer, activations, 0)
        entrants["onnxruntime"] = onnxruntime_int4(src, layer, 4 if activations == "int8" else 1)
        label = f"u4 {m}x{k}x{n}, {activations} activations, {impl}"
        race(label, src @ weights.T, TOLERANCES[activations], entrants, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--device", default="cpu", help="as for dnnpy.Engine")
    add("--rounds", type=int, default=7)
    add("--only", choices=("dense", "u4", "layers"), help="one part of the table")
    add("--dense", nargs="+", choices=DENSE, default=DENSE)
    add("--rows", type=int, nargs="+", default=[1, 16, 512], help="of the 4-bit layers")
    add("--group", type=int, default=128, help="of their weights")
    add("--activations", nargs="+", choices=FPMATH, default=FPMATH, help="what they become")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds={options.rounds} must be at least 1")
    stream = dnn.Stream(dnn.Engine(options.device))
    device = stream.engine.device
    print(f"{device.name}, {device.max_compute_units} cores, {device.platform.name}")
    print("Each time is followed by its ratio to dnnpy's, and the relative RMS error.")
    if options.only in (None, "dense"):
        for dtype in options.dense:
            dense(stream, f"{dtype}:{DENSE[dtype]}", 2048, options.rounds)
    if options.only in (None, "u4"):
        int4(stream, options.rows, 4096, 4096, options)
    if options.only in (None, "layers"):
        for k, n in SMALL_LAYERS:
            int4(stream, options.rows, k, n, options)


if __name__ == "__main__":
    main()
