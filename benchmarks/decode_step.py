"""examples/llama.py at Llama-3-8B's shapes, beside PyTorch in a CUDA graph.

    python benchmarks/decode_step.py                    # every row
    python benchmarks/decode_step.py --steps 1x64 16x2048 --prompts --runtimes cuda

A step is BATCHxCONTEXT: one recorded token for each text, from its id to the next id. Both sides
have random u4 weights in groups of 128, the head included, and PyTorch has its int4 kernel. A
prompt runs up to the id of its first new token, and there PyTorch's weights are bf16.

PyTorch has q, k and v as one layer, gate and up as another, and the fastest of its SDPA back ends.
The sides take turns, and each one's median round counts. It needs an NVIDIA GPU and a CUDA build of
torch.
"""

import argparse
import functools
import runpy
import statistics
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import dnnpy as dnn
from dnnpy.checkpoints import QuantizedWeights
from dnnpy.post_ops import Glu

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/llama.py")))

GROUP, ROUNDS = 128, 5
CALLS = {"step": 10, "prompt": 2}
SDPA_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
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


@functools.cache
def random_halves(engine, dims):
    some = np.random.default_rng(0).normal(size=2**20 + 1).astype(np.float16)
    return dnn.Memory.from_numpy(engine, np.resize(some, dims))


class RandomLlama(example.Llama):
    def __init__(self, stream, context, batch):
        gains = np.ones(LLAMA_3_8B["hidden_size"], np.float16)
        checkpoint = SimpleNamespace(config=LLAMA_3_8B, names=(), layers=(), tensor=lambda _: gains)
        super().__init__(stream, checkpoint, "u4", context, batch)

    def call(self, descriptor, **fixed):
        """The same programs as the example's, but only those that this row runs are compiled."""
        return functools.partial(descriptor.create_lazily().execute, self.stream, **fixed)

    def embeddings(self):
        return random_halves(self.engine, (self.config.vocab_size, self.config.hidden_size))

    def linear(self, names, src, dst, *post_ops):
        is_gated = any(isinstance(post_op, Glu) for post_op in post_ops)
        weights = blank_weights(dst.dims[1] * (1 + is_gated), src.dims[1])
        attr = weights.attr(post_ops=post_ops)
        pd = dnn.FullyConnectedDesc(self.engine, src, weights.desc, dst, attr=attr)
        sides = ("weights", "weights_zero_points", "weights_scales")
        return self.call(pd, **{n: packed(self.engine, pd.args[n], names[0]) for n in sides})


@functools.cache
def blank_weights(n, k):
    u4, groups = dnn.DType.u4.numpy, (n, k // GROUP)
    arrays = np.empty((n, k), u4), np.ones(groups, np.float16), np.zeros(groups, u4)
    return QuantizedWeights(*arrays, group_size=GROUP)


def our_side(stream, kind, batch, context):
    """A call that queues the work, one that waits, and the logits of a first call."""
    model = RandomLlama(stream, context, batch)
    tokens = np.random.default_rng(0).integers(0, model.config.vocab_size, (batch, context))
    if kind == "prompt":
        prompts = tokens.tolist()

        def work():
            model.lengths[:] = 0
            model.feed(prompts)

    else:
        earlier = random_halves(stream.engine, model.cache.dims)
        fill = model.call(dnn.ReorderDesc(stream.engine, earlier.desc, model.cache), src=earlier)
        for layer in model.layers:
            fill(dst=layer.keys)
            fill(dst=layer.values)
        model.send(tokens[:, 0], [context] * batch)
        with stream.record() as step:  # The example's own, but the texts keep their length.
            model.forward(batch)
            model.advance(src_1=0)
        work = functools.partial(step, stream)

    work()
    logits = model.logits.numpy()
    assert np.isfinite(logits).all() and logits.any()
    return work, stream.wait, logits


def torch_random(*dims):
    return torch.randn(dims, dtype=torch.bfloat16, device="cuda")


def int4_layer(k, n):
    codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, device="cuda")
    weights = torch._convert_weight_to_int4pack(codes, 8)
    parameters = torch.full((k // GROUP, n, 2), 0.002, dtype=torch.bfloat16, device="cuda")
    return lambda x: torch._weight_int4pack_mm(x, weights, GROUP, parameters)


def bf16_layer(k, n):
    return functools.partial(functional.linear, weight=torch_random(n, k) * k**-0.5)


@functools.lru_cache(maxsize=1)
def torch_weights(layer):
    """The embeddings, the four layers of each block, and the head."""
    c = SimpleNamespace(**LLAMA_3_8B)
    width, wide = c.hidden_size, c.intermediate_size
    qkv = width + 2 * c.num_key_value_heads * width // c.num_attention_heads
    shapes = (width, qkv), (width, width), (width, 2 * wide), (wide, width)
    blocks = [[layer(*shape) for shape in shapes] for _ in range(c.num_hidden_layers)]
    return torch_random(c.vocab_size, width), blocks, layer(width, c.vocab_size)


def torch_forward(kind, batch, context):
    c = SimpleNamespace(**LLAMA_3_8B)
    width, heads, kv_heads = c.hidden_size, c.num_attention_heads, c.num_key_value_heads
    dim, new = width // heads, context if kind == "prompt" else 1
    table, blocks, head = torch_weights(bf16_layer if kind == "prompt" else int4_layer)
    caches = [torch_random(2, batch, kv_heads, context, dim) for _ in blocks]
    gain, cos, signed_sin = torch_random(width), torch_random(new, dim), torch_random(new, dim)
    tokens = torch.randint(0, c.vocab_size, (batch * new,), device=table.device)

    def forward():
        x = functional.embedding(tokens, table)
        for (qkv, out, gate_up, down), cache in zip(blocks, caches, strict=True):
            h = qkv(functional.rms_norm(x, (width,), gain))
            h = h.view(batch, new, -1, dim).transpose(1, 2)
            qk = h[:, : heads + kv_heads]
            torch.addcmul(qk * cos, qk.roll(dim // 2, -1), signed_sin, out=qk)
            cache[..., -new:, :] = h[:, heads:].unflatten(1, (2, kv_heads)).transpose(0, 1)
            mixed = functional.scaled_dot_product_attention(
                h[:, :heads], *cache, is_causal=new > 1, enable_gqa=True
            )
            x = x + out(mixed.transpose(1, 2).reshape(-1, width))
            gate, up = gate_up(functional.rms_norm(x, (width,), gain)).chunk(2, -1)
            x = x + down(functional.silu(gate) * up)
        return head(functional.rms_norm(x[new - 1 :: new], (width,), gain)).argmax(-1)

    return forward


def torch_sides(*row):
    """A graph for each SDPA back end that takes the problem."""
    forward, sides = torch_forward(*row), {}
    for name, backend in SDPA_BACKENDS.items():
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
            try:
                forward()
            except RuntimeError as error:
                if "No available kernel" not in str(error):
                    print(f"torch's {name} back end is left out: {error}")
                continue
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                forward()
        sides[name] = graph.replay, torch.cuda.synchronize, forward  # The last keeps the tensors.
    return sides


def milliseconds(calls, work, wait, _):
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls * 1000


def measure(streams, kind, batch, context):
    label = f"prompt of {context}" if kind == "prompt" else f"step, {batch} x {context}"
    ours = {name: our_side(stream, kind, batch, context) for name, stream in streams.items()}
    first, *others = (logits for _, _, logits in ours.values())
    for logits in others:
        np.testing.assert_array_equal(logits, first, "the runtimes' logits differ")
    theirs = torch_sides(kind, batch, context)
    sides = ours | theirs
    rounds = [[milliseconds(CALLS[kind], *side) for side in sides.values()] for _ in range(ROUNDS)]
    times = dict(zip(sides, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    best, own = min(theirs, key=times.get), [times[name] for name in ours]
    cells = [label, *(f"{ms:.2f}" for ms in own), f"{times[best]:.2f} ({best})"]
    print("|", " | ".join([*cells, f"{times[best] / own[-1]:.2f}x"]), "|", flush=True)


def batch_and_context(text):
    batch, context = map(int, text.split("x"))
    return batch, context


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    steps, runtimes = [(1, 32), (1, 64), (1, 2048), (1, 8192), (16, 2048)], ["opencl", "cuda"]
    add = parser.add_argument
    add("--steps", type=batch_and_context, nargs="*", default=steps, metavar="BATCHxCONTEXT")
    add("--prompts", type=int, nargs="*", default=[2048], metavar="TOKENS")
    add("--runtimes", nargs="+", choices=runtimes, default=runtimes)
    options = parser.parse_args()
    streams = {r: dnn.Stream(dnn.Engine.default("gpu", runtime=r)) for r in options.runtimes}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: ms\n")
    titles = ["work", *(f"dnnpy, {r}" for r in streams), "torch", f"speed of {[*streams][-1]}"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)
    for batch, context in options.steps:
        measure(streams, "step", batch, context)
    for tokens in options.prompts:
        measure(streams, "prompt", 1, tokens)


if __name__ == "__main__":
    main()
