"""Greedy text generation by a Llama-family model, on dnnpy's primitives alone.

    python examples/llama.py --prompt "The capital of France is" --max-tokens 40 --weights u4

docs/guides/llama.md walks through this file.
"""

import argparse
import math
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc
from dnnpy.checkpoints import Checkpoint
from dnnpy.post_ops import Binary, Eltwise, Sum

sys.path.insert(0, str(Path(__file__).parent))  # runpy does not, as python does for a script.
from llama_files import (
    check_tensors,
    end_tokens,
    head_name,
    join,
    model_folder,
    read_config,
    read_embeddings,
    read_file,
    read_layer,
    rope_tables,
)
from model_download import MODEL

MOST_ROWS = 128  # A longer prompt is fed in pieces.
WINDOW_STEP = 64  # A prompt reads the cache up to a multiple of this, and masks the excess.


class Llama:
    """A decoder with a KV cache of `context` tokens. All is compiled and allocated here."""

    def __init__(self, stream, checkpoint, weights="f32", context=2048):
        self.stream = stream
        self.engine = engine = stream.engine
        self.checkpoint, self.weight_type = checkpoint, weights
        self.config = c = read_config(checkpoint.config, context)
        self.context, self.capacity = context, round_up(context, WINDOW_STEP)
        on_gpu = engine.kind == "gpu"
        self.dtype = dnn.DType("f16" if on_gpu and weights != "f32" else "f32")
        check_tensors(checkpoint, c)
        self.embeddings = read_embeddings(checkpoint, c)
        require_shape("an embedding", self.embeddings.shape[1:], (c.hidden_size,))

        # All layers share the temporaries, which lie in one allocation.
        most = self.descs(MOST_ROWS, self.capacity)
        names = "positions x normed qkv scores shares mixed hidden gathered".split()
        memories = dnn.MemoryPool(stream).memories(*(getattr(most, name) for name in names))
        self.buffers = SimpleNamespace(**dict(zip(names, memories, strict=True)))
        self.logits = dnn.Memory(engine, MemoryDesc((1, len(self.embeddings)), "f32"))

        # Primitives are described once, for any number of rows and any length of the cache.
        d = self.descs(RUNTIME, RUNTIME)
        cos, sin = (dnn.Memory.from_numpy(engine, table) for table in rope_tables(c, context))
        rope = dnn.RopeDesc(engine, d.qk, cos.desc, sin.desc, d.qk, token_axis=0)
        self.rope = binder(rope, cos=cos, sin=sin)
        self.append = binder(dnn.ScatterDesc(engine, d.kv, d.positions, d.cache))
        self.score = binder(dnn.MatmulDesc(engine, d.q, d.keys, d.scores))
        self.softmax = binder(
            dnn.SoftmaxDesc(engine, d.row_scores, d.row_shares, scale=c.head_dim**-0.5, causal=True)
        )
        self.mix = binder(dnn.MatmulDesc(engine, d.shares, d.values, d.head_mixed))
        self.layers = [self.layer(f"model.layers.{i}.", d) for i in range(c.num_hidden_layers)]
        self.final_norm = self.norm("model.norm", d)
        head = head_name(checkpoint, c)
        self.head = self.linear([head], self.descs(1, 1).normed, self.logits.desc)

        # The step of one token reads its position on the device, so one recording serves them all.
        self.token_tensors, calls = self.bind(1, self.capacity)
        with stream.record() as self.token_step:
            for call in calls:
                call(stream)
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
            positions=MemoryDesc((rows,), "s32"),
            x=MemoryDesc((rows, c.hidden_size), "f32"),
            normed=MemoryDesc((rows, c.hidden_size), dtype),
            qkv=MemoryDesc((rows, qkv), dtype),
            qk=MemoryDesc((rows, heads + kv_heads, dim), dtype, strides=(qkv, dim, 1)),
            q=MemoryDesc((rows, kv_heads, group, dim), dtype, strides=(qkv, group * dim, dim, 1)),
            kv=MemoryDesc((rows, kv), dtype, strides=(qkv, 1)),
            cache=MemoryDesc((capacity, kv), dtype),
            keys=MemoryDesc((1, kv_heads, dim, window), dtype, strides=(0, dim, 1, kv)),
            values=MemoryDesc((1, kv_heads, window, dim), dtype, strides=(0, dim, kv, 1)),
            scores=MemoryDesc((rows, kv_heads, group, window), "f32", strides=by_group),
            shares=MemoryDesc((rows, kv_heads, group, window), dtype, strides=by_group),
            row_scores=MemoryDesc((heads, rows, window), "f32", strides=by_head),
            row_shares=MemoryDesc((heads, rows, window), dtype, strides=by_head),
            head_mixed=MemoryDesc((rows, kv_heads, group, dim), dtype),
            mixed=MemoryDesc((rows, heads * dim), dtype),
            hidden=MemoryDesc((rows, c.intermediate_size), dtype),
            gathered=MemoryDesc((rows, max(c.hidden_size, qkv, c.intermediate_size)), dtype),
        )

    def layer(self, prefix, d):
        attention, mlp = prefix + "self_attn.", prefix + "mlp."
        return SimpleNamespace(
            attention_norm=self.norm(prefix + "input_layernorm", d),
            qkv=self.linear([f"{attention}{part}_proj" for part in "qkv"], d.normed, d.qkv),
            # Zeros, as a masked share of 0 times a stray NaN would still be NaN.
            cache=dnn.Memory.from_numpy(self.engine, np.zeros(d.cache.dims, self.dtype.numpy)),
            out=self.linear([attention + "o_proj"], d.mixed, d.x, Sum()),
            mlp_norm=self.norm(prefix + "post_attention_layernorm", d),
            gate=self.linear([mlp + "gate_proj"], d.normed, d.hidden, Eltwise("swish", alpha=1)),
            up=self.linear([mlp + "up_proj"], d.normed, d.hidden, Binary("mul", d.hidden)),
            down=self.linear([mlp + "down_proj"], d.hidden, d.x, Sum()),
        )

    def norm(self, name, d):
        weights = dnn.Memory.from_numpy(self.engine, self.checkpoint.tensor(name + ".weight"))
        require_shape(name, weights.desc.dims, d.x.dims[1:])
        epsilon = self.config.rms_norm_eps
        pd = dnn.RmsNormDesc(self.engine, d.x, weights.desc, d.normed, epsilon=epsilon)
        return binder(pd, weights=weights)

    def linear(self, names, src, dst, *post_ops):
        """One fc for the layers in `names`, stacked, with its weights packed for its kernel."""
        layers = [read_layer(self.checkpoint, name, self.weight_type) for name in names]
        weights = join(layers, self.dtype)
        require_shape(" + ".join(names), weights.shape, (dst.dims[1], src.dims[1]))
        attr, bias = weights.attr(post_ops=post_ops), weights.bias_desc
        pd = dnn.FullyConnectedDesc(self.engine, src, weights.desc, dst, bias, attr)
        fc = binder(pd, **weights.upload(self.stream, pd, src_is_reordered=True))
        if weights.input_order is None:
            return fc

        # Weights in activation order take their inputs permuted.
        order = dnn.Memory.from_numpy(self.engine, weights.input_order.astype(np.int32))
        gather = binder(dnn.GatherDesc(self.engine, src, order.desc, src, axis=1), indices=order)

        def bind_both(src, **args):
            gathered = self.buffers.gathered.view(src.desc)
            return gather(src=src, dst=gathered) + fc(src=gathered, **args)

        return bind_both

    def bind(self, rows, window):
        """The tensors and the calls of one step, over the first `window` places of the cache."""
        d, size = self.descs(rows, window), self.dtype.numpy.itemsize
        views = {name: whole.view(getattr(d, name)) for name, whole in vars(self.buffers).items()}
        t = SimpleNamespace(**views)
        q, qk = t.qkv.view(d.q), t.qkv.view(d.qk)
        kv = t.qkv.view(d.kv, offset=d.mixed.dims[1] * size)
        start = t.positions.view(MemoryDesc((1, 1, 1), "s32"))
        rope = self.rope(src=qk, dst=qk, position=start)
        softmax = self.softmax(
            src=t.scores.view(d.row_scores), dst=t.shares.view(d.row_shares), causal_offset=start
        )
        calls = []
        for layer in self.layers:
            keys = layer.cache.view(d.keys)
            values = layer.cache.view(d.values, offset=d.kv.dims[1] // 2 * size)
            calls += layer.attention_norm(src=t.x, dst=t.normed)
            calls += layer.qkv(src=t.normed, dst=t.qkv)
            calls += rope
            calls += self.append(src=kv, indices=t.positions, dst=layer.cache)
            calls += self.score(src=q, weights=keys, dst=t.scores)
            calls += softmax
            calls += self.mix(src=t.shares, weights=values, dst=t.mixed.view(d.head_mixed))
            calls += layer.out(src=t.mixed, dst=t.x)
            calls += layer.mlp_norm(src=t.x, dst=t.normed)
            calls += layer.gate(src=t.normed, dst=t.hidden)
            calls += layer.up(src=t.normed, post_op_0=t.hidden, dst=t.hidden)
            calls += layer.down(src=t.hidden, dst=t.x)
        last = t.x.submemory((1, d.x.dims[1]), (rows - 1, 0))
        last_normed = t.normed.submemory(last.desc.dims, (0, 0))
        calls += self.final_norm(src=last, dst=last_normed)
        calls += self.head(src=last_normed, dst=self.logits)
        return t, calls

    def step(self, tokens):
        tensors, calls = self.token_tensors, [self.token_step]
        if len(tokens) > 1:
            tensors, calls = self.bind(
                len(tokens), round_up(self.length + len(tokens), WINDOW_STEP)
            )
        tensors.x.write(self.stream, self.embeddings[tokens], blocking=False)
        tensors.positions.write(self.stream, self.length + np.arange(len(tokens)), blocking=False)
        for call in calls:
            call(self.stream)
        self.length += len(tokens)

    def feed(self, tokens):
        """Appends `tokens` to the text, and returns the logits of the token after them."""
        if not 0 < len(tokens) <= self.context - self.length:
            raise ValueError(
                f"{len(tokens)} tokens after {self.length}: the context is {self.context}"
            )
        if strays := [token for token in tokens if not 0 <= token < len(self.embeddings)]:
            raise ValueError(f"token {strays[0]} is not among the model's {len(self.embeddings)}")
        for start in range(0, len(tokens), MOST_ROWS):
            self.step(tokens[start : start + MOST_ROWS])
        return self.logits.numpy()[0]

    def generate(self, tokens, count):
        for _ in range(count):
            logits = self.feed(tokens)
            tokens = [int(logits.argmax())]
            if not math.isfinite(logits[tokens[0]]):
                raise ValueError(f"the logits are not finite, with activations in {self.dtype}")
            yield tokens[0]


def binder(descriptor, **weights):
    """Compiles it. The result takes the other arguments, and gives a list of bound calls."""
    primitive = descriptor.create()
    return lambda **activations: [primitive.bind(**weights, **activations)]


def require_shape(name, shape, wanted):
    if shape != wanted:
        raise ValueError(f"{name} has shape {shape}, but config.json calls for {wanted}")


def round_up(count, step):
    return -(-count // step) * step


def run(options):
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    folder = model_folder(options.model)
    checkpoint = Checkpoint(folder)
    tokenizer = read_file(folder / "tokenizer.json", Tokenizer.from_str)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if not (prompt := tokenizer.encode(options.prompt).ids):
        raise ValueError(f"--prompt {options.prompt!r} holds no token")
    ends = end_tokens(folder, checkpoint.config)
    stream = dnn.Stream(dnn.Engine())
    model = Llama(stream, checkpoint, options.weights, len(prompt) + options.max_tokens)

    decoder, times = DecodeStream(prompt, skip_special_tokens=True), [time.perf_counter()]
    print(options.prompt, end="", flush=True)
    for token in model.generate(prompt, options.max_tokens):
        times.append(time.perf_counter())
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
        if token in ends:
            break
    timed = times[1:] if len(times) > 2 else times  # The first token's time is the prompt's.
    speed = (len(timed) - 1) / (timed[-1] - timed[0])
    weights = "the checkpoint's quantized" if checkpoint.layers else options.weights
    print(f"\n\n{speed:.1f} tokens per second, {weights} weights, {stream.engine.device.name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--prompt", default="The capital of France is", metavar="TEXT", help="continued as it is")
    add("--max-tokens", type=int, default=40, metavar="N", help="default: %(default)s")
    add("--weights", choices=("f32", "f16", "s8", "u4"), default="f32", help="default: f32")
    add("--model", default=MODEL, metavar="NAME_OR_DIR", help="default: %(default)s")
    options = parser.parse_args()
    if options.max_tokens < 1:
        parser.error(f"--max-tokens is {options.max_tokens}, but must be at least 1")
    if options.prompt.encode(errors="replace").decode() != options.prompt:
        parser.error("--prompt is not valid UTF-8")
    sys.stdout.reconfigure(errors="replace")  # A model can write what a console cannot show.
    try:
        run(options)
    except ModuleNotFoundError as error:
        sys.exit(f"llama.py: {error.name} is missing: install dnnpy with its extra, 'demo'")
    except (dnn.Error, ValueError, OSError) as error:
        sys.exit(f"llama.py: {options.model}: {error}")


if __name__ == "__main__":
    main()
