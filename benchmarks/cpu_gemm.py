"""dnnpy's CPU gemm beside numpy, PyTorch, CLBlast and oneDNN, every result checked against float64.

    python benchmarks/cpu_gemm.py [--rounds 7] [--device cpu] [--only f32|u4|layers] [--src f32]

CLBlast takes part if it is installed, and oneDNN if DNNPY_ONEDNN names libdnnl. Contenders take
turns, so that a busy spell hits them all; each figure is a median over the rounds. PyTorch's int4
kernel is made for bf16 activations, so it runs with those, and also with dnnpy's if they differ.
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Iterable

# They would hold numpy below its speed.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import ml_dtypes
import numpy as np
import torch
from cpu_peers import Contender, clblast, onednn

import dnnpy as dnn

SMALL_LAYERS = [(576, 192), (576, 576), (576, 1536), (1536, 576), (576, 49152)]
"""K and N in SmolLM2-135M."""
TURN_SECONDS = 0.05
# Long enough for the last contender's threads to stop spinning. OpenBLAS's spin the longest.
REST_SECONDS = {"numpy": 0.2}
# Largest error over the root mean square of the result. PyTorch's result is bf16.
TOLERANCES = {"torch": 3e-2, "torch f16": 4e-3}
OTHER_TYPES = {"f16": torch.float16, "f32": torch.float32}


def dnnpy_contender(
    stream: dnn.Stream, pd: dnn.MatmulDesc, values: dict[str, np.ndarray]
) -> Contender:
    values = {**values, "dst": np.full(pd.args["dst"].dims, np.nan)}
    args = {
        name: dnn.Memory.from_numpy(stream.engine, values[name], pd.args[name]) for name in values
    }
    call = pd.create().bind(**args)

    def run() -> None:
        call(stream)
        stream.wait()

    return Contender(run, args["dst"].numpy)


def race(
    label: str, expected: np.ndarray, entrants: dict[str, Contender | None], rounds: int
) -> None:
    contenders = {name: contender for name, contender in entrants.items() if contender}
    for name, contender in contenders.items():
        contender.run()
        error = np.abs(contender.result() - expected).max() / np.sqrt(np.mean(expected**2))
        if not error < TOLERANCES.get(name, 2e-5):
            raise SystemExit(f"{label}: {name} is wrong by {error:.2g} of a typical value")
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(one_turn(contender))
            time.sleep(REST_SECONDS.get(name, 0.02))
    own = times.pop("dnnpy")
    cells = [f"{label:<26} dnnpy {statistics.median(own) * 1e3:7.3f} ms"]
    for name, theirs in times.items():
        ratio = statistics.median(peer / mine for peer, mine in zip(theirs, own, strict=True))
        cells.append(f"{name} {statistics.median(theirs) * 1e3:7.3f} ms ({ratio:5.2f}x)")
    print("   ".join(cells), flush=True)


def one_turn(contender: Contender) -> float:
    samples: list[float] = []
    while len(samples) < 3 or sum(samples) < TURN_SECONDS:
        start = time.perf_counter()
        contender.run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def dense(stream: dnn.Stream, size: int, rounds: int) -> None:
    src, weights = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    desc = dnn.MemoryDesc((size, size), "f32")
    pd = dnn.MatmulDesc(stream.engine, desc, desc, desc)
    dst = np.full_like(src, np.nan)
    entrants = {
        "dnnpy": dnnpy_contender(stream, pd, {"src": src, "weights": weights}),
        "numpy": Contender(lambda: np.matmul(src, weights, out=dst), lambda: dst),
        "CLBlast": clblast(stream.queue, src, weights),
        "oneDNN": onednn(src, weights),
    }
    race(f"f32 {size}x{size}x{size}", src.astype(np.float64) @ weights, entrants, rounds)


def int4(
    stream: dnn.Stream, rows: Iterable[int], k: int, n: int, options: argparse.Namespace
) -> None:
    """Activations and scales are bf16 numbers, so that every contender has the same inputs."""
    rng, group = np.random.default_rng(0), math.gcd(k, 128)

    def as_bf16(values: np.ndarray) -> np.ndarray:
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)

    codes, zero_points = rng.integers(0, 16, (k, n)), rng.integers(0, 16, (k // group, n))
    scales = as_bf16(rng.uniform(0.005, 0.02, zero_points.shape))
    weights = (codes - zero_points.repeat(group, 0)) * scales.repeat(group, 0)
    attr = dnn.Attr(
        scales={"weights": dnn.Quant(mask=0b11, groups=(group, 1), dtype="bf16")},
        zero_points={"weights": dnn.Quant(mask=0b11, groups=(group, 1), dtype="u4")},
        fpmath=options.fpmath,
    )
    # PyTorch computes (code - 8) * scale + offset.
    torch_weights = torch._convert_weight_to_int4pack_for_cpu(
        torch.tensor(codes.T).int().contiguous(), 1
    )
    parameters = torch.tensor(np.stack([scales, (8 - zero_points) * scales], -1))

    def torch_contender(src: np.ndarray, dtype: torch.dtype) -> Contender:
        activations, torch_parameters = torch.tensor(src).to(dtype), parameters.to(dtype)

        def run() -> torch.Tensor:
            return torch._weight_int4pack_mm_for_cpu(
                activations, torch_weights, group, torch_parameters
            )

        return Contender(run, lambda: run().float().numpy())

    for m in rows:
        src = as_bf16(rng.standard_normal((m, k)))
        pd = dnn.MatmulDesc(
            stream.engine,
            src=dnn.MemoryDesc((m, k), options.src),
            weights=dnn.MemoryDesc((k, n), "u4", "any"),
            dst=dnn.MemoryDesc((m, n), "f32"),
            attr=attr,
        )
        values = {"src": src, "weights": codes}
        values |= {"weights_scales": scales, "weights_zero_points": zero_points}
        entrants = {
            "dnnpy": dnnpy_contender(stream, pd, values),
            "torch": torch_contender(src, torch.bfloat16),
            "oneDNN": onednn(src, codes, (scales, zero_points)),
        }
        if options.src != "bf16":
            entrants[f"torch {options.src}"] = torch_contender(src, OTHER_TYPES[options.src])
        race(f"{options.src}:u4 {m}x{k}x{n}", src @ weights, entrants, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="as for dnnpy.Engine")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=("f32", "u4", "layers"), help="one part of the table")
    parser.add_argument(
        "--src", choices=("bf16", "f16", "f32"), default="bf16", help="dnnpy's activations for u4"
    )
    parser.add_argument("--fpmath", choices=("strict", "bf16"), default="strict", help="for u4")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds={options.rounds} must be at least 1")
    stream = dnn.Stream(dnn.Engine(options.device))
    device = stream.engine.device
    print(f"{device.name}, {device.max_compute_units} cores, {device.platform.name}")
    print("In brackets: the peer's time over dnnpy's.")
    if options.only in (None, "f32"):
        dense(stream, 1536, options.rounds)
    if options.only in (None, "u4"):
        int4(stream, range(1, 17), 4096, 4096, options)
    if options.only in (None, "layers"):
        for k, n in SMALL_LAYERS:
            int4(stream, (1, 8, 32), k, n, options)


if __name__ == "__main__":
    main()
