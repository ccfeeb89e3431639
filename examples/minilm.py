"""MiniLM embeds sentences, and says how alike they are, on dnnpy's primitives alone.

    python examples/minilm.py "A man is eating." "Someone has lunch." "The train is late."

docs/guides/resnet-and-minilm.md walks through this file.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import dnnpy as dnn
from dnnpy import RUNTIME, Memory, MemoryDesc
from dnnpy.checkpoints import Checkpoint
from dnnpy.post_ops import Eltwise, Sum

sys.path.insert(0, str(Path(__file__).parent))  # runpy does not, as python does for a script.
from model_download import DownloadError, download


class Encoder:
    """A transformers BERT with mean pooling. Its primitives take any batch and any length."""

    def __init__(self, stream, checkpoint, dtype="f32"):
        self.stream, self.engine, self.checkpoint = stream, stream.engine, checkpoint
        self.dtype, self.config = dtype, checkpoint.config
        self.steps, self.activations, self.most_tokens = {}, [], 0
        kind = self.config.get("model_type"), self.config.get("hidden_act")
        if kind != ("bert", "gelu"):
            raise ValueError(
                f"config.json describes a {kind[0]} with {kind[1]}, not a BERT with gelu"
            )
        self.width, self.heads = self.config["hidden_size"], self.config["num_attention_heads"]
        tokens = MemoryDesc((RUNTIME, RUNTIME, self.width), dtype)  # [sentences, length, width]
        qkv = MemoryDesc((RUNTIME, RUNTIME, 3 * self.width), dtype)

        words, places, kinds = (
            self.tensor(f"embeddings.{name}_embeddings.weight")
            for name in ("word", "position", "token_type")
        )
        self.words, self.places = self.upload(words), self.upload((places + kinds[0])[None])
        ids = MemoryDesc((RUNTIME, RUNTIME), "s32")
        self.gather = dnn.GatherDesc(self.engine, self.words.desc, ids, tokens).create()
        places = MemoryDesc((1, RUNTIME, self.width), dtype)
        self.add = dnn.BinaryDesc(self.engine, "add", tokens, places, tokens).create()
        self.first_norm = self.norm("embeddings.LayerNorm", tokens)

        part = MemoryDesc(tokens.dims, dtype, strides=qkv.strides)  # A third of each row.
        self.attention = dnn.AttentionDesc(
            self.engine,
            *[self.by_head(part)] * 3,
            dst=self.by_head(tokens),
            kv_lengths=MemoryDesc((RUNTIME,), "s32"),
        ).create()
        self.layers = [
            (
                self.linear([f"{name}.attention.self.{x}" for x in ("query", "key", "value")]),
                self.linear([f"{name}.attention.output.dense"], Sum()),
                self.norm(f"{name}.attention.output.LayerNorm", tokens),
                self.linear([f"{name}.intermediate.dense"], Eltwise("gelu_erf")),
                self.linear([f"{name}.output.dense"], Sum()),
                self.norm(f"{name}.output.LayerNorm", tokens),
            )
            for name in (f"encoder.layer.{i}" for i in range(self.config["num_hidden_layers"]))
        ]
        shares = MemoryDesc((RUNTIME, 1, RUNTIME), "f32")
        means = MemoryDesc((RUNTIME, 1, self.width), "f32")
        self.pool = dnn.MatmulDesc(self.engine, shares, tokens, means).create()

    def by_head(self, desc):
        """[sentences, length, width] as [sentences, heads, length, head size]."""
        dims = (*desc.dims[:2], self.heads, self.width // self.heads)
        return desc.reshape(dims).permute((0, 2, 1, 3))

    def linear(self, names, *post_ops):
        """Several names make one layer, with their outputs side by side."""
        weights, bias = (
            np.concatenate([self.tensor(f"{name}.{part}") for name in names])
            for part in ("weight", "bias")
        )
        pd = dnn.FullyConnectedDesc(
            self.engine,
            src=MemoryDesc((RUNTIME, RUNTIME, weights.shape[1]), self.dtype),
            weights=MemoryDesc(weights.shape, self.dtype, "any"),
            dst=MemoryDesc((RUNTIME, RUNTIME, len(bias)), self.dtype),
            bias=MemoryDesc(bias.shape, "f32"),
            attr=dnn.Attr(post_ops=post_ops),
        )
        return self.with_constants(pd, weights=weights, bias=bias)

    def norm(self, name, tokens):
        row, epsilon = MemoryDesc((self.width,), "f32"), self.config["layer_norm_eps"]
        pd = dnn.LayerNormDesc(self.engine, tokens, row, row, epsilon=epsilon)
        weights, bias = self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias")
        return self.with_constants(pd, weights=weights, bias=bias)

    def with_constants(self, pd, **values):
        """Uploads them in the layouts that the kernel chose."""
        primitive = pd.create()
        constants = {
            key: Memory.from_numpy(self.engine, x, pd.args[key]) for key, x in values.items()
        }
        return lambda src, dst: primitive.execute(self.stream, src=src, dst=dst, **constants)

    def tensor(self, name):
        name = name if name in self.checkpoint.names else f"bert.{name}"
        return self.checkpoint.tensor(name).astype(np.float32)

    def upload(self, values):
        return Memory.from_numpy(self.engine, values, MemoryDesc(values.shape, self.dtype))

    def __call__(self, sentences):
        """Takes a list of token ids for each sentence, and returns vectors of length 1."""
        lengths = np.array([len(ids) for ids in sentences])
        shape = len(sentences), int(lengths.max())
        if shape not in self.steps:
            self.steps[shape] = self.record(*shape)
        step, inputs, means = self.steps[shape]
        ids = [[*ids, *[0] * (shape[1] - len(ids))] for ids in sentences]
        shares = (np.arange(shape[1]) < lengths[:, None, None]) / lengths[:, None, None]
        for memory, values in zip(inputs, (ids, lengths, shares), strict=True):
            memory.write(self.stream, values, blocking=False)
        step(self.stream)
        vectors = means.numpy()[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def record(self, batch, length):
        """The step for one shape, with its inputs and its result. Nothing is compiled."""
        widths = (self.width, self.width, 3 * self.width, self.config["intermediate_size"])
        descs = [MemoryDesc((batch, length, width), self.dtype) for width in widths]
        if batch * length > self.most_tokens:  # All steps share the largest one's activations.
            self.steps.clear()
            self.most_tokens = 2 * batch * length
            self.activations = [
                Memory(self.engine, MemoryDesc((self.most_tokens, width), self.dtype))
                for width in widths
            ]
        x, mixed, qkv, wide = map(Memory.view, self.activations, descs)
        ids, lengths, shares, means = (
            Memory(self.engine, MemoryDesc(dims, dtype))
            for dims, dtype in (
                ((batch, length), "s32"),
                ((batch,), "s32"),
                ((batch, 1, length), "f32"),
                ((batch, 1, self.width), "f32"),
            )
        )
        parts = (qkv.submemory(x.desc.dims, (0, 0, i * self.width)) for i in range(3))
        views = (memory.view(self.by_head(memory.desc)) for memory in (*parts, mixed))
        by_head = dict(zip(("query", "key", "value", "dst"), views, strict=True))

        places = self.places.submemory((1, length, self.width), (0, 0, 0))
        with (stream := self.stream).record() as step:
            self.gather.execute(stream, src=self.words, indices=ids, dst=x)
            self.add.execute(stream, src_0=x, src_1=places, dst=x)
            self.first_norm(x, x)
            for project, add_mixed, norm, expand, add_contracted, last_norm in self.layers:
                project(x, qkv)
                self.attention.execute(stream, kv_lengths=lengths, **by_head)
                add_mixed(mixed, x)
                norm(x, x)
                expand(x, wide)
                add_contracted(wide, x)
                last_norm(x, x)
            self.pool.execute(stream, src=shares, weights=x, dst=means)
        return step, (ids, lengths, shares), means


def run(options):
    from tokenizers import Tokenizer

    folder = Path(options.model).expanduser()
    if not folder.is_dir():
        folder = download(options.model, ["config.json", "tokenizer.json"])
    checkpoint, stream = Checkpoint(folder), dnn.Stream(dnn.Engine())
    encoder = Encoder(stream, checkpoint, "f16" if stream.engine.kind == "gpu" else "f32")
    tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    tokenizer.no_padding()
    tokenizer.enable_truncation(checkpoint.config["max_position_embeddings"])
    vectors = encoder([each.ids for each in tokenizer.encode_batch(options.sentences)])
    for sentence, cosines in zip(options.sentences, vectors @ vectors.T, strict=True):
        print(*(f"{cosine:5.2f}" for cosine in cosines), "", sentence)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="+", metavar="SENTENCE")
    default = "sentence-transformers/all-MiniLM-L6-v2"
    parser.add_argument("--model", default=default, help="or a folder; default: %(default)s")
    try:
        run(parser.parse_args())
    except ModuleNotFoundError as error:
        sys.exit(f"minilm.py: {error.name} is missing: install dnnpy with its extra, 'demo'")
    except (dnn.Error, DownloadError, ValueError, OSError) as error:
        sys.exit(f"minilm.py: {error}")


if __name__ == "__main__":
    main()
