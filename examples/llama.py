"""Greedy text generation by a Llama-family model, on dnnpy's primitives alone.

    python examples/llama.py --prompt "The capital of France is" --max-tokens 40 --weights u4

docs/llama.md walks through this file.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyopencl as cl

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc
from dnnpy.checkpoints import Checkpoint, QuantizedWeights, quantize
from dnnpy.post_ops import Binary, Eltwise, Sum

MOST_ROWS = 128  # A longer prompt is fed in pieces.
WINDOW_STEP = 64  # Attention reads the cache up to a multiple of this, and masks the excess.


class Llama:
    """A decoder with a KV cache of `context` tokens. All is compiled and allocated here."""

    def __init__(self, stream, checkpoint, weights="f32", context=2048):
        self.stream, self.engine = stream, stream.engine
        self.checkpoint, self.weight_type = checkpoint, weights
        self.config = c = read_config(checkpoint.config, context)
        self.context, self.capacity = context, round_up(context, WINDOW_STEP)
        on_gpu = self.engine.device.type & cl.device_type.GPU
        self.dtype = dnn.DType("f16" if on_gpu and weights != "f32" else "f32")
        self.embeddings = checkpoint.tensor("model.embed_tokens.weight")

        # Primitives are described once, for any number of rows and any length of the cache.
        d = self.descs(RUNTIME, RUNTIME)
        cos, sin = (self.upload(table) for table in rope_tables(c, context))
        self.tables = {"cos": cos, "sin": sin}
        self.rope = dnn.RopeDesc(self.engine, d.qk, cos.desc, sin.desc, d.qk, token_axis=0).create()
        self.append = dnn.ReorderDesc(self.engine, d.kv, d.cache).create()
        self.score = dnn.MatmulDesc(self.engine, d.q, d.keys, d.scores).create()
        self.softmax = dnn.SoftmaxDesc(
            self.engine, d.head_scores, d.head_shares, scale=c.head_dim**-0.5, causal=True
        ).create()
        self.mix = dnn.MatmulDesc(self.engine, d.shares, d.values, d.head_mixed).create()
        self.layers = [self.layer(f"model.layers.{i}.", d) for i in range(c.num_hidden_layers)]
        self.final_norm = self.norm("model.norm", d)
        self.logits = dnn.Memory(self.engine, MemoryDesc((1, len(self.embeddings)), "f32"))
        head = "model.embed_tokens" if c.tie_word_embeddings else "lm_head"
        self.head = self.linear([head], self.descs(1, 1).normed, self.logits.desc)

        # All layers share the temporaries, which lie in one allocation.
        most = self.descs(MOST_ROWS, self.capacity)
        names = ("x", "normed", "qkv", "scores", "shares", "mixed", "hidden")
        memories = dnn.Pool(stream).memories(*(getattr(most, name) for name in names))
        self.buffers = SimpleNamespace(**dict(zip(names, memories, strict=True)))
        self.position = dnn.Memory(self.engine, MemoryDesc((1, 1, 1), "s32"))

        # One step over the whole cache grows the stream's scratchpad to its final size.
        self.length, self.bound_shape = 0, None
        self.step([0], self.capacity)
        self.length = 0

    def descs(self, rows, window):
        """Every tensor of a step. No stride depends on `rows` or `window`, so no program does."""
        c, dtype, capacity = self.config, self.dtype, self.capacity
        heads, kv_heads, dim = c.num_attention_heads, c.num_key_value_heads, c.head_dim
        group, kv = heads // kv_heads, 2 * kv_heads * dim
        qkv = heads * dim + kv
        # The query heads that share a key head are the M rows of one matmul.
        by_group = (heads * capacity, group * capacity, capacity, 1)
        by_head = (capacity, heads * capacity, 1)
        return SimpleNamespace(
            x=MemoryDesc((rows, c.hidden_size), "f32"),
            normed=MemoryDesc((rows, c.hidden_size), dtype),
            qkv=MemoryDesc((rows, qkv), dtype),
            qk=MemoryDesc((rows, heads + kv_heads, dim), dtype, strides=(qkv, dim, 1)),
            q=MemoryDesc((rows, kv_heads, group, dim), dtype, strides=(qkv, group * dim, dim, 1)),
            kv=MemoryDesc((rows, kv), dtype, strides=(qkv, 1)),
            cache=MemoryDesc((rows, kv), dtype),
            keys=MemoryDesc((1, kv_heads, dim, window), dtype, strides=(0, dim, 1, kv)),
            values=MemoryDesc((1, kv_heads, window, dim), dtype, strides=(0, dim, kv, 1)),
            scores=MemoryDesc((rows, kv_heads, group, window), "f32", strides=by_group),
            shares=MemoryDesc((rows, kv_heads, group, window), dtype, strides=by_group),
            head_scores=MemoryDesc((heads, rows, window), "f32", strides=by_head),
            head_shares=MemoryDesc((heads, rows, window), dtype, strides=by_head),
            head_mixed=MemoryDesc((rows, kv_heads, group, dim), dtype),
            mixed=MemoryDesc((rows, heads * dim), dtype),
            hidden=MemoryDesc((rows, c.intermediate_size), dtype),
        )

    def layer(self, prefix, d):
        attention, mlp = prefix + "self_attn.", prefix + "mlp."
        cache = MemoryDesc((self.capacity, d.cache.dims[1]), self.dtype)
        return SimpleNamespace(
            attention_norm=self.norm(prefix + "input_layernorm", d),
            qkv=self.linear([f"{attention}{part}_proj" for part in "qkv"], d.normed, d.qkv),
            # Zeros, as a masked share of 0 times a stray NaN would still be NaN.
            cache=dnn.Memory.from_numpy(self.engine, np.zeros(cache.dims, cache.dtype.numpy)),
            out=self.linear([attention + "o_proj"], d.mixed, d.x, Sum()),
            mlp_norm=self.norm(prefix + "post_attention_layernorm", d),
            gate=self.linear([mlp + "gate_proj"], d.normed, d.hidden, Eltwise("swish", alpha=1)),
            up=self.linear([mlp + "up_proj"], d.normed, d.hidden, Binary("mul", d.hidden)),
            down=self.linear([mlp + "down_proj"], d.hidden, d.x, Sum()),
        )

    def norm(self, name, d):
        weights = self.upload(self.checkpoint.tensor(name + ".weight"))
        epsilon = self.config.rms_norm_eps
        pd = dnn.RmsNormDesc(self.engine, d.x, weights.desc, d.normed, epsilon=epsilon)
        return Module(pd, {"weights": weights})

    def linear(self, names, src, dst, *post_ops):
        """One fc for the layers in `names`, stacked, with its weights packed for its kernel."""
        if names[0] in self.checkpoint.layers or self.weight_type in ("s8", "u4"):
            weights = quantized(self.checkpoint, names, self.weight_type)
            attr, bias = weights.attr(post_ops=post_ops), weights.bias_desc
            pd = dnn.FullyConnectedDesc(self.engine, src, weights.desc, dst, bias, attr)
            return Module(pd, weights.upload(self.stream, pd))
        weights, bias = stacked(self.checkpoint, names)
        args = {} if bias is None else {"bias": self.upload(bias)}
        packed = MemoryDesc(weights.shape, self.weight_type, "any")
        attr, bias = dnn.Attr(post_ops=post_ops), args["bias"].desc if args else None
        pd = dnn.FullyConnectedDesc(self.engine, src, packed, dst, bias, attr)
        args["weights"] = dnn.reorder(self.stream, self.upload(weights), pd.args["weights"])
        self.stream.wait()  # Frees the unpacked copy.
        return Module(pd, args)

    def upload(self, array):
        return dnn.Memory.from_numpy(self.engine, array)

    def bind(self, rows, window):
        """Yields the calls of one step. They serve until `rows` or `window` changes."""
        d, b, size = self.descs(rows, window), self.buffers, self.dtype.numpy.itemsize
        x, normed, qkv = b.x.view(d.x), b.normed.view(d.normed), b.qkv.view(d.qkv)
        mixed, hidden, qk = b.mixed.view(d.mixed), b.hidden.view(d.hidden), qkv.view(d.qk)
        q, kv = qkv.view(d.q), qkv.view(d.kv, offset=d.mixed.dims[1] * size)
        scores, shares = b.scores.view(d.scores), b.shares.view(d.shares)
        head_mixed = mixed.view(d.head_mixed)
        rope = self.rope.bind(src=qk, dst=qk, position=self.position, **self.tables)
        softmax = self.softmax.bind(
            src=scores.view(d.head_scores),
            dst=shares.view(d.head_shares),
            causal_offset=self.position,
        )
        for layer in self.layers:
            keys = layer.cache.view(d.keys)
            values = layer.cache.view(d.values, offset=d.kv.dims[1] // 2 * size)
            yield layer.attention_norm.bind(src=x, dst=normed)
            yield layer.qkv.bind(src=normed, dst=qkv)
            yield rope
            yield lambda stream, cache=layer.cache: self.append.execute(
                stream, src=kv, dst=cache.submemory(d.kv.dims, (self.length, 0))
            )
            yield self.score.bind(src=q, weights=keys, dst=scores)
            yield softmax
            yield self.mix.bind(src=shares, weights=values, dst=head_mixed)
            yield layer.out.bind(src=mixed, dst=x)
            yield layer.mlp_norm.bind(src=x, dst=normed)
            yield layer.gate.bind(src=normed, dst=hidden)
            yield layer.up.bind(src=normed, post_op_0=hidden, dst=hidden)
            yield layer.down.bind(src=hidden, dst=x)
        last = x.submemory((1, d.x.dims[1]), (rows - 1, 0))
        last_normed = normed.submemory(last.desc.dims, (0, 0))
        yield self.final_norm.bind(src=last, dst=last_normed)
        yield self.head.bind(src=last_normed, dst=self.logits)

    def step(self, tokens, window):
        if self.bound_shape != (len(tokens), window):
            self.bound_shape = (len(tokens), window)
            self.calls = list(self.bind(*self.bound_shape))
            self.x = self.buffers.x.view(self.descs(*self.bound_shape).x)
        self.x.write(self.stream, self.embeddings[tokens])
        self.position.write(self.stream, self.length)
        for call in self.calls:
            call(self.stream)
        self.length += len(tokens)

    def feed(self, tokens):
        """Appends `tokens` to the text, and returns the logits of the token after them."""
        if not 0 < len(tokens) <= self.context - self.length:
            raise ValueError(
                f"{len(tokens)} tokens after {self.length}: the context is {self.context}"
            )
        for start in range(0, len(tokens), MOST_ROWS):
            piece = tokens[start : start + MOST_ROWS]
            self.step(piece, round_up(self.length + len(piece), WINDOW_STEP))
        return self.logits.numpy()[0]

    def generate(self, tokens, count):
        for _ in range(count):
            logits = self.feed(tokens)
            tokens = [int(logits.argmax())]
            if not math.isfinite(logits[tokens[0]]):
                raise ValueError(f"the logits are not finite, with activations in {self.dtype}")
            yield tokens[0]


class Module:
    """A primitive with its weights."""

    def __init__(self, descriptor, weights):
        self.primitive, self.weights = descriptor.create(), weights

    def bind(self, **activations):
        return self.primitive.bind(**self.weights, **activations)


def joined(arrays):
    return None if arrays[0] is None else np.concatenate(arrays)


def stacked(checkpoint, names):
    """The weights and the bias of float layers that share their input."""
    weights = [checkpoint.tensor(name + ".weight") for name in names]
    has_bias = names[0] + ".bias" in checkpoint.names
    biases = [checkpoint.tensor(name + ".bias") if has_bias else None for name in names]
    return joined(weights), joined(biases)


def quantized(checkpoint, names, dtype):
    """The same for layers that are stored quantized, or else are rounded here to `dtype`."""
    if names[0] not in checkpoint.layers:
        weights, bias = stacked(checkpoint, names)
        group_size = max(32, math.gcd(weights.shape[1], 128)) if dtype == "u4" else None
        return quantize(weights, dtype, group_size, bias=bias)
    parts = [checkpoint.layer(name) for name in names]
    if any(part.input_order is not None for part in parts):
        raise ValueError(f"unsupported model: {names[0]} is stored in activation order")
    fields = ("values", "scales", "zero_points", "bias")
    arrays = {field: joined([getattr(part, field) for part in parts]) for field in fields}
    return QuantizedWeights(**arrays, group_size=parts[0].group_size)


def round_up(count, step):
    return -(-count // step) * step


def read_config(given, context):
    """config.json with its defaults filled in. Raises ValueError for what this file cannot run."""
    c = {key: value for key, value in given.items() if value is not None}
    rope = c.get("rope_scaling") or c.get("rope_parameters") or {}
    rope = {
        "rope_theta": c.get("rope_theta", 1e4),
        "rope_type": rope.get("type", "default"),
        **rope,
    }
    for name, value, supported in (
        ("model_type", c.get("model_type"), ("llama", "mistral", "qwen2")),
        ("hidden_act", c.get("hidden_act", "silu"), ("silu",)),
        ("rope_type", rope["rope_type"], ("default", "linear", "llama3")),
    ):
        if value not in supported:
            raise ValueError(f"unsupported model: {name} is {value!r}, not one of {supported}")
    limit = c.get("max_position_embeddings", math.inf)
    if c.get("use_sliding_window", True):
        limit = min(limit, c.get("sliding_window", limit))
    if context > limit:
        raise ValueError(
            f"the prompt and the new tokens are {context} tokens; the limit is {limit}"
        )
    for name in ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"):
        if name not in c:
            raise ValueError(f"config.json lacks {name}")
    defaults = {
        "num_key_value_heads": c["num_attention_heads"],
        "head_dim": c["hidden_size"] // c["num_attention_heads"],
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    return SimpleNamespace(**defaults | c | {"rope": SimpleNamespace(**rope)})


def rope_tables(config, positions):
    rope = config.rope
    frequencies = rope.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if rope.rope_type == "linear":
        frequencies /= rope.factor
    elif rope.rope_type == "llama3":  # Slow waves are stretched, fast ones kept, the rest blended.
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = np.interp(turns, (rope.low_freq_factor, rope.high_freq_factor), (0, 1))
        frequencies *= kept + (1 - kept) / rope.factor
    angles = np.outer(np.arange(positions), frequencies)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def model_folder(name):
    if Path(name).exists():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))


def end_tokens(folder, config):
    path = folder / "generation_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else config
    return np.ravel(settings.get("eos_token_id")).tolist()


def run(options):
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    folder = model_folder(options.model)
    checkpoint = Checkpoint(folder)
    tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    prompt = tokenizer.encode(options.prompt).ids
    if not prompt or options.max_tokens < 1:
        raise ValueError("--prompt must hold a token, and --max-tokens must be at least 1")
    stream = dnn.Stream(dnn.Engine())
    model = Llama(stream, checkpoint, options.weights, len(prompt) + options.max_tokens)

    decoder = DecodeStream(prompt, skip_special_tokens=True)
    ends, times = end_tokens(folder, checkpoint.config), [time.perf_counter()]
    print(options.prompt, end="", flush=True)
    for token in model.generate(prompt, options.max_tokens):
        times.append(time.perf_counter())
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
        if token in ends:
            break
    timed = times[1:] if len(times) > 2 else times  # The first token's time is the prompt's.
    speed = (len(timed) - 1) / (timed[-1] - timed[0])
    print(
        f"\n\n{speed:.1f} tokens per second, {options.weights} weights, {stream.engine.device.name}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--max-tokens", type=int, default=40)
    parser.add_argument("--weights", choices=("f32", "f16", "s8", "u4"), default="f32")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="NAME_OR_DIR"
    )
    options = parser.parse_args()
    try:
        run(options)
    except (dnn.Error, ValueError, OSError) as error:
        sys.exit(f"llama.py: {options.model}: {error}")


if __name__ == "__main__":
    main()
