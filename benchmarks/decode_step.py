"""One recorded step of examples/llama.py at Llama-3-8B's shapes, beside PyTorch's in a CUDA graph.

    python benchmarks/decode_step.py --contexts 32 2048 8192

Both sides have random u4 weights in groups of 128, the head included. PyTorch has its int4 kernel,
with q, k and v as one layer and gate and up as another, and SDPA. The sides take turns, and each
one's median round counts. It needs an NVIDIA GPU and a CUDA build of torch.
"""

import argparse
import functools
import runpy
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

import dnnpy as dnn
from dnnpy.checkpoints import QuantizedWeights

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/llama.py")))

GROUP, STEPS, ROUNDS = 128, 20, 7
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**17,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}


@functools.cache
def noise():
    return np.random.default_rng(0).integers(0, 2**63, 2**25).view(np.uint8)


@functools.cache
def packed(engine, desc, layer):
    """Any bytes are valid packed weights. Each `layer` has its own, for models of any context."""
    if desc.dtype == "f16":
        return dnn.Memory.from_numpy(engine, np.full(desc.dims, 0.002, np.float16), desc)
    return dnn.Memory.from_numpy(engine, noise()[: desc.nbytes]).view(desc)


class RandomLlama(example.Llama):
    def __init__(self, stream, config, context):
        rng, width = np.random.default_rng(0), config["hidden_size"]
        embeddings = np.broadcast_to(rng.random(width, "f4") - 0.5, (config["vocab_size"], width))
        checkpoint = SimpleNamespace(
            config=config,
            names=(),
            layers=(),
            tensor=lambda name: embeddings if "embed" in name else np.ones(width, np.float16),
        )
        super().__init__(stream, checkpoint, "u4", context)

    def linear(self, names, src, dst, *post_ops):
        shape, u4 = (dst.dims[1], src.dims[1]), dnn.DType.u4.numpy
        groups = (shape[0], shape[1] // GROUP)
        arrays = np.empty(shape, u4), np.ones(groups, np.float16), np.zeros(groups, u4)
        weights = QuantizedWeights(*arrays, group_size=GROUP)
        attr = weights.attr(post_ops=post_ops)
        pd = dnn.FullyConnectedDesc(self.engine, src, weights.desc, dst, attr=attr)
        sides = ("weights", "weights_zero_points", "weights_scales")
        return example.binder(pd, **{n: packed(self.engine, pd.args[n], names[0]) for n in sides})


def our_step(runtime, context):
    """A call that replays the step, one that waits, and the logits of the last position."""
    stream = dnn.Stream(dnn.Engine.default("gpu", runtime=runtime))
    model = RandomLlama(stream, LLAMA_3_8B, context)
    model.length = context - 1
    logits = model.feed([1])
    assert np.isfinite(logits).all() and logits.any()
    return functools.partial(model.token_step, stream), stream.wait, logits


def int4_layer(k, n):
    codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, device="cuda")
    weights = torch._convert_weight_to_int4pack(codes, 8)
    parameters = torch.full((k // GROUP, n, 2), 0.002, dtype=torch.bfloat16, device="cuda")
    return lambda x: torch._weight_int4pack_mm(x, weights, GROUP, parameters)


def torch_step(context):
    c = SimpleNamespace(**LLAMA_3_8B)
    width, heads, kv_heads = c.hidden_size, c.num_attention_heads, c.num_key_value_heads
    dim, wide = width // heads, c.intermediate_size
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    shapes = (width, width + 2 * kv_heads * dim), (width, width), (width, 2 * wide), (wide, width)
    layers = [
        (*(int4_layer(*shape) for shape in shapes), random(2, 1, kv_heads, context, dim))
        for _ in range(c.num_hidden_layers)
    ]
    head, embedding, gain = int4_layer(width, c.vocab_size), random(1, width), random(width)
    cos, signed_sin = random(dim), random(dim)

    def step():
        x = embedding
        for qkv, out, gate_up, down, cache in layers:
            h = qkv(functional.rms_norm(x, (width,), gain)).view(1, -1, 1, dim)
            qk = h[:, : heads + kv_heads]
            torch.addcmul(qk * cos, qk.roll(dim // 2, -1), signed_sin, out=qk)
            cache[..., -1:, :] = h[:, heads:].view(2, 1, kv_heads, 1, dim)
            mixed = functional.scaled_dot_product_attention(h[:, :heads], *cache, enable_gqa=True)
            x = x + out(mixed.reshape(1, width))
            gate, up = gate_up(functional.rms_norm(x, (width,), gain)).chunk(2, -1)
            x = x + down(functional.silu(gate) * up)
        return head(functional.rms_norm(x, (width,), gain))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda weights=step: graph.replay(), torch.cuda.synchronize, None


def milliseconds(replay, wait, _):
    wait()
    start = time.perf_counter()
    for _ in range(STEPS):
        replay()
    wait()
    return (time.perf_counter() - start) / STEPS * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--contexts", type=int, nargs="+", default=[32, 2048, 8192])
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: ms per step\n")
    print("| context | dnnpy, OpenCL | dnnpy, CUDA | torch | CUDA's speed |\n|---|---|---|---|---|")
    for context in parser.parse_args().contexts:
        sides = our_step("opencl", context), our_step("cuda", context), torch_step(context)
        np.testing.assert_array_equal(sides[0][2], sides[1][2], "the runtimes' logits differ")
        rounds = [[milliseconds(*side) for side in sides] for _ in range(ROUNDS)]
        opencl, cuda, peer = map(statistics.median, zip(*rounds, strict=True))
        row = f"| {context} | {opencl:.2f} | {cuda:.2f} | {peer:.2f} | {peer / cuda:.2f}x |"
        print(row, flush=True)


if __name__ == "__main__":
    main()
