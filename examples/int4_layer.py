"""Quantizes one real layer to int4, and runs it with SiLU fused in.

python examples/int4_layer.py [CHECKPOINT] [--tensor NAME] [--rows M] [--group-size G]
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint, quantize

sys.path.insert(0, str(Path(__file__).parent))  # runpy does not, as python does for a script.
from model_download import MODEL, DownloadError, download


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", nargs="?", help=f"a safetensors file or folder ({MODEL})")
    parser.add_argument("--tensor", help="an [OC, IC] matrix in it (the first gate projection)")
    parser.add_argument("--rows", type=positive, default=1, help="rows of input (%(default)s)")
    parser.add_argument("--group-size", type=positive, default=64, help="(%(default)s)")
    options = parser.parse_args()

    checkpoint = Checkpoint(options.checkpoint or download(MODEL))
    name = options.tensor or first_matrix(checkpoint)
    floats = checkpoint.tensor(name)
    weights, quantize_ms = timed(lambda: quantize(floats, "u4", options.group_size))
    outputs, inputs = weights.shape

    # The descriptor checks the problem and picks a kernel, which picks the weights' layout.
    engine = dnn.Engine()
    stream = dnn.Stream(engine)
    pd = dnn.FullyConnectedDesc(
        engine,
        src=dnn.MemoryDesc((options.rows, inputs), "f16"),
        weights=weights.desc,
        dst=dnn.MemoryDesc((options.rows, outputs), "f16"),
        attr=weights.attr(post_ops=[dnn.post_ops.Eltwise("swish", alpha=1.0)]),
    )
    layer, create_ms = timed(pd.create)
    packed, pack_ms = timed(lambda: weights.upload(stream, pd))

    x = np.random.default_rng(0).standard_normal((options.rows, inputs)).astype(np.float16)
    dst = dnn.Memory(engine, pd.args["dst"])
    run = layer.bind(src=dnn.Memory.from_numpy(engine, x), dst=dst, **packed)
    run(stream)
    result = dst.numpy()

    kernel_error = error(result, with_numpy(x, weights.dequantize(), np.float64))
    rounding_error = error(result, with_numpy(x, floats, np.float64))
    call_ms = median_ms(lambda: run(stream).wait())
    x32, floats32 = x.astype(np.float32), floats.astype(np.float32)
    numpy_ms = median_ms(lambda: with_numpy(x32, floats32, np.float32))
    packed_bytes = sum(memory.desc.nbytes for memory in packed.values())
    print(f"device   {engine.device.name.strip()}")
    print(f"layer    silu(x @ {name}.T), x {list(x.shape)}, weights {list(floats.shape)}")
    print(f"size     {floats.nbytes:,} bytes as {floats.dtype}, {packed_bytes:,} as int4")
    print(f"kernel   {pd.impl}")
    print(f"error    {kernel_error:.1e} against numpy on the same int4 weights")
    print(f"         {rounding_error:.1e} against numpy on the original weights")
    print(
        f"once     quantize {quantize_ms:.0f} ms, create {create_ms:.0f} ms, pack {pack_ms:.0f} ms"
    )
    print(f"a call   {call_ms:.3f} ms with the wait for it; numpy in float32 {numpy_ms:.3f} ms")


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def first_matrix(checkpoint):
    for name in sorted(checkpoint.names, key=lambda name: ("gate_proj" not in name, name)):
        tensor = checkpoint.tensor(name)
        if tensor.ndim == 2 and "float" in tensor.dtype.name:
            return name
    sys.exit(f"{checkpoint} holds no matrix of floats")


def with_numpy(x, weights, dtype):
    y = x.astype(dtype, copy=False) @ weights.astype(dtype, copy=False).T
    return y * (1 + np.tanh(y / 2)) / 2


def error(result, expected):
    """The worst element's error, relative to the largest output."""
    return np.abs(result - expected).max() / (np.abs(expected).max() or 1)


def timed(function):
    start = time.perf_counter()
    return function(), (time.perf_counter() - start) * 1e3


def median_ms(function):
    return np.median([timed(function)[1] for _ in range(25)])


if __name__ == "__main__":
    try:
        main()
    except DownloadError as problem:
        sys.exit(f"error: {problem}\nName a safetensors file or a model's folder instead.")
    except dnn.Error as problem:
        sys.exit(f"error: {problem}")
