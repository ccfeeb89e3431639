"""Greedy text generation by a Llama-family model, on dnnpy's primitives alone.

    python examples/llama.py --prompt "The capital of France is" "One, two," --weights u4

docs/guides/llama.md walks through this file.
"""

import argparse
import functools
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc
from dnnpy.checkpoints import Checkpoint
from dnnpy.post_ops import Glu, Sum

sys.path.insert(0, str(Path(__file__).parent))  # runpy does not, as python does for a script.
from llama_files import (
    check_tensors,
    end_tokens,
    head_name,
    join,
    model_folder,
    read_config,
    read_embeddings,
    read_layer,
    require_shape,
    rope_tables,
    stored_config,
)
from llama_texts import Texts, check_prompts
from model_download import MODEL

MOST_ROWS = 2048  # Longer prompts are fed in pieces.
PAGE = 64  # The tokens in a page of the KV cache.


class Llama:
    """A decoder for `batch` texts of up to `context` tokens. All is compiled and allocated here."""

    def __init__(self, stream, checkpoint, weights="f32", context=2048, batch=1, fpmath=None):
        self.stream, self.checkpoint, self.weight_type = stream, checkpoint, weights
        self.engine = engine = stream.engine
        self.fpmath = fpmath
        self.config = c = read_config(stored_config(checkpoint), context)
        self.dtype = dnn.DType("f16" if engine.kind == "gpu" and weights != "f32" else "f32")
        self.context, self.lengths = context, np.zeros(batch, int)
        check_tensors(checkpoint, c)
        self.table = table = self.embeddings()

        # All layers share the temporaries.
        most = self.descs(max(batch, min(MOST_ROWS, batch * context)))
        names = "tokens embedded x normed qkv mixed hidden gathered".split()
        self.buffers = {name: dnn.Memory(engine, getattr(most, name)) for name in names}
        self.logits = self.zeros((batch, table.desc.dims[0]), "f32")
        self.best = self.zeros((batch, 1), "f32")
        self.tokens = self.buffers["tokens"].view(MemoryDesc((batch, 1), "s32"))
        self.kv_lengths, self.offsets = self.zeros(batch, "s32"), self.zeros(batch + 1, "s32")
        # A server would hand pages out as its texts grow. Here they are dealt out in turn.
        pages = np.arange(batch * math.ceil(context / PAGE), dtype=np.int32).reshape(-1, batch)
        self.block_table = dnn.Memory.from_numpy(engine, pages.T.copy())
        self.cache = MemoryDesc((pages.size, c.num_key_value_heads, PAGE, c.head_dim), self.dtype)
        self.cos, self.sin = (dnn.Memory.from_numpy(engine, x) for x in rope_tables(c, context))

        # Primitives are described once, for any number of rows.
        d, one = self.descs(RUNTIME, is_ragged=True), self.descs(batch)
        self.embed = self.call(dnn.GatherDesc(engine, table.desc, d.tokens, d.embedded), src=table)
        self.widen = self.call(dnn.ReorderDesc(engine, d.embedded, d.x))
        self.prompt_attention = self.attention(d, query_offsets=self.offsets)
        self.token_attention = self.attention(one)
        self.layers = [self.layer(f"model.layers.{i}.", d) for i in range(c.num_hidden_layers)]
        self.final_norm = self.norm("model.norm", d)
        self.head = self.linear([head_name(checkpoint, c)], one.normed, self.logits.desc)
        argmax = dnn.TopKDesc(engine, self.logits.desc, self.tokens.desc, self.best.desc)
        self.choose = self.call(argmax, src=self.logits, indices=self.tokens, values=self.best)
        lengths = self.kv_lengths
        add = dnn.BinaryDesc(engine, "add", lengths.desc, MemoryDesc((1,), "s32"), lengths.desc)
        self.advance = self.call(add, src_0=lengths, dst=lengths)

        # A step leaves the next one's tokens and lengths on the device, so one recording does.
        with stream.record() as self.token_step:
            self.forward(batch)
            self.advance(src_1=1)

    def descs(self, rows, is_ragged=False):
        """Every tensor of a step. No stride depends on `rows`, so no program does."""
        c, dtype = self.config, self.dtype
        heads, kv_heads, dim = c.num_attention_heads, c.num_key_value_heads, c.head_dim
        qkv = (heads + 2 * kv_heads) * dim

        def by_head(count, width):
            dims = (1, count, rows, dim) if is_ragged else (rows, count, 1, dim)
            return MemoryDesc(dims, dtype, strides=(width, dim, width, 1))

        return SimpleNamespace(
            tokens=MemoryDesc((rows,), "s32"),
            embedded=MemoryDesc((rows, c.hidden_size), self.table.desc.dtype),
            x=MemoryDesc((rows, c.hidden_size), "f32"),
            normed=MemoryDesc((rows, c.hidden_size), dtype),
            qkv=MemoryDesc((rows, qkv), dtype),
            query=by_head(heads, qkv),
            kv=by_head(kv_heads, qkv),
            mixed=MemoryDesc((rows, heads * dim), dtype),
            mixed_heads=by_head(heads, heads * dim),
            hidden=MemoryDesc((rows, c.intermediate_size), dtype),
            gathered=MemoryDesc((rows, max(c.hidden_size, qkv, c.intermediate_size)), dtype),
        )

    def zeros(self, dims, dtype):
        return dnn.Memory.from_numpy(self.engine, np.zeros(dims, dnn.DType(dtype).numpy))

    def call(self, descriptor, **fixed):
        """Compiles it. The result takes the other arguments, and queues the work."""
        return functools.partial(descriptor.create().execute, self.stream, **fixed)

    def embeddings(self):
        return dnn.Memory.from_numpy(self.engine, read_embeddings(self.checkpoint, self.config))

    def attention(self, d, **indices):
        """Two calls: the rotary embedding with the write into the cache, and attention over it."""
        indices |= {"kv_lengths": self.kv_lengths, "block_table": self.block_table}
        descs, caches = {name: memory.desc for name, memory in indices.items()}, [self.cache] * 2
        rope = {"query": d.query, "cos": self.cos.desc, "sin": self.sin.desc}
        write = dnn.CacheWriteDesc(self.engine, d.kv, d.kv, *caches, **descs, **rope)
        read = dnn.AttentionDesc(self.engine, d.query, *caches, d.mixed_heads, causal=True, **descs)
        return self.call(write, cos=self.cos, sin=self.sin, **indices), self.call(read, **indices)

    def layer(self, prefix, d):
        attention, mlp, swiglu = prefix + "self_attn.", prefix + "mlp.", Glu("swish", alpha=1)
        return SimpleNamespace(
            attention_norm=self.norm(prefix + "input_layernorm", d),
            qkv=self.linear([f"{attention}{part}_proj" for part in "qkv"], d.normed, d.qkv),
            keys=dnn.Memory(self.engine, self.cache),
            values=dnn.Memory(self.engine, self.cache),
            out=self.linear([attention + "o_proj"], d.mixed, d.x, Sum()),
            mlp_norm=self.norm(prefix + "post_attention_layernorm", d),
            gate_up=self.linear([mlp + "gate_proj", mlp + "up_proj"], d.normed, d.hidden, swiglu),
            down=self.linear([mlp + "down_proj"], d.hidden, d.x, Sum()),
        )

    def norm(self, name, d):
        weights = dnn.Memory.from_numpy(self.engine, self.checkpoint.tensor(name + ".weight"))
        require_shape(name, weights.desc.dims, d.x.dims[1:])
        epsilon = self.config.rms_norm_eps
        pd = dnn.RmsNormDesc(self.engine, d.x, weights.desc, d.normed, epsilon=epsilon)
        return self.call(pd, weights=weights)

    def linear(self, names, src, dst, *post_ops):
        """One fc for the layers in `names`, stacked, with its weights packed for its kernel."""
        is_gated = any(isinstance(post_op, Glu) for post_op in post_ops)
        layers = [read_layer(self.checkpoint, name, self.weight_type) for name in names]
        parts = join(layers, self.dtype, interleave=is_gated)
        widths, wanted = [x.shape[0] for x in parts], (dst.dims[1] * (1 + is_gated), src.dims[1])
        for part in parts:
            require_shape(" + ".join(names), (sum(widths), part.shape[1]), wanted)
        if len(parts) == 1:
            return self.fc(parts[0], src, dst, post_ops)

        # Layers that are stored differently, as v often is in a GGUF, each fill their own columns.
        def columns(whole, width):
            return MemoryDesc((whole.dims[0], width), whole.dtype, strides=(whole.dims[1], 1))

        calls = [self.fc(part, src, columns(dst, part.shape[0]), post_ops) for part in parts]

        def each(src, dst):
            for index, call in enumerate(calls):
                offset = sum(widths[:index]) * dst.desc.dtype.numpy.itemsize
                call(src=src, dst=dst.view(columns(dst.desc, widths[index]), offset))

        return each

    def fc(self, weights, src, dst, post_ops):
        attr, bias = weights.attr(post_ops=post_ops, fpmath=self.fpmath), weights.bias_desc
        pd = dnn.FullyConnectedDesc(self.engine, src, weights.desc, dst, bias, attr)
        fc = self.call(pd, **weights.upload(self.stream, pd, src_is_reordered=True))
        if weights.input_order is None:
            return fc

        # Weights in activation order take their inputs permuted.
        order = dnn.Memory.from_numpy(self.engine, weights.input_order.astype(np.int32))
        gather = self.call(dnn.GatherDesc(self.engine, src, order.desc, src, axis=1), indices=order)

        def both(src, dst):
            gathered = self.buffers["gathered"].view(src.desc)
            gather(src=src, dst=gathered)
            fc(src=gathered, dst=dst)

        return both

    def forward(self, rows, is_prompt=False):
        """Chooses each text's next token. A piece of the prompts only fills the caches."""
        d = self.descs(rows, is_ragged=is_prompt)
        t = SimpleNamespace(**{name: m.view(getattr(d, name)) for name, m in self.buffers.items()})
        head_bytes = self.config.head_dim * self.dtype.numpy.itemsize
        query, mixed = t.qkv.view(d.query), t.mixed.view(d.mixed_heads)
        key = t.qkv.view(d.kv, d.query.dims[1] * head_bytes)
        value = t.qkv.view(d.kv, (d.query.dims[1] + d.kv.dims[1]) * head_bytes)
        write, attend = self.prompt_attention if is_prompt else self.token_attention
        self.embed(indices=t.tokens, dst=t.embedded)
        self.widen(src=t.embedded, dst=t.x)
        for layer in self.layers:
            layer.attention_norm(src=t.x, dst=t.normed)
            layer.qkv(src=t.normed, dst=t.qkv)
            write(query=query, key=key, value=value, key_cache=layer.keys, value_cache=layer.values)
            if is_prompt and layer is self.layers[-1]:
                return
            attend(query=query, key=layer.keys, value=layer.values, dst=mixed)
            layer.out(src=t.mixed, dst=t.x)
            layer.mlp_norm(src=t.x, dst=t.normed)
            layer.gate_up(src=t.normed, dst=t.hidden)
            layer.down(src=t.hidden, dst=t.x)
        self.final_norm(src=t.x, dst=t.normed)
        self.head(src=t.normed, dst=self.logits)
        self.choose()

    def feed(self, prompts):
        """Appends a list of tokens to each text. `logits` and `tokens` get what follows them."""
        check_prompts(prompts, self.lengths, self.context, self.table.desc.dims[0])
        # Each prompt's last token is left to the recorded step, which has the head.
        packed = [token for prompt in prompts for token in prompt[:-1]]
        ends = np.cumsum([0, *(len(prompt) - 1 for prompt in prompts)])
        for start in range(0, len(packed), MOST_ROWS):
            piece = packed[start : start + MOST_ROWS]
            offsets = np.clip(ends - start, 0, len(piece))
            self.lengths += np.diff(offsets)
            self.send(piece, self.lengths)
            self.offsets.write(self.stream, offsets, blocking=False)
            self.forward(len(piece), is_prompt=True)
        self.send([prompt[-1] for prompt in prompts], self.lengths + 1)
        self.step()

    def send(self, tokens, lengths):
        memory = self.buffers["tokens"].view(MemoryDesc((len(tokens),), "s32"))
        memory.write(self.stream, tokens, blocking=False)
        self.kv_lengths.write(self.stream, lengths, blocking=False)

    def step(self):
        if self.lengths.max() == self.context:
            raise ValueError(f"a text has filled the context of {self.context} tokens")
        self.token_step(self.stream)
        self.lengths += 1

    def generate(self, prompts, count):
        """Yields `count` lists, each with the next token of every text."""
        for index in range(count):
            self.step() if index else self.feed(prompts)
            if not np.isfinite(self.best.numpy()).all():
                raise ValueError(f"the logits are not finite, with activations in {self.dtype}")
            yield self.tokens.numpy()[:, 0].tolist()


def open_checkpoint(path):
    return Checkpoint(path, None if path.is_dir() else {"transformers_names": True})


def run(options):
    folder = model_folder(options.model)
    checkpoint, texts = open_checkpoint(folder), Texts(folder, options.prompt)
    ends = end_tokens(folder, checkpoint.config)
    stream, context = dnn.Stream(dnn.Engine()), max(map(len, texts.prompts)) + options.max_tokens
    weights = options.weights or ("f32" if folder.is_dir() else "f16")
    model = Llama(stream, checkpoint, weights, context, len(texts.prompts), options.fpmath)
    speed = texts.show(model.generate(texts.prompts, options.max_tokens), ends)
    weights = "the checkpoint's quantized" if checkpoint.layers else weights
    print(f"\n\n{speed:.1f} tokens per second, {weights} weights, {stream.engine.device.name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--prompt", action="extend", nargs="+", metavar="TEXT", help="each is continued as it is")
    add("--max-tokens", type=int, default=40, metavar="N", help="default: %(default)s")
    add("--weights", choices=("f32", "f16", "s8", "u4"), help="default: f32, f16 for a GGUF")
    add("--fpmath", metavar="MODE", help="Attr's fpmath, for the linear layers: s8 is the fastest")
    add("--model", default=MODEL, metavar="NAME_OR_PATH", help="or a .gguf; default: %(default)s")
    options = parser.parse_args()
    if options.max_tokens < 1:
        parser.error(f"--max-tokens is {options.max_tokens}, but must be at least 1")
    options.prompt = options.prompt or ["The capital of France is"]
    if any(text.encode(errors="replace").decode() != text for text in options.prompt):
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
