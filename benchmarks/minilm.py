"""examples/minilm.py beside onnxruntime, on the CPU, in f32.

    python benchmarks/minilm.py

The weights are random, at MiniLM-L6's shapes. onnxruntime runs the model as exported and after
its transformer optimizer, and the faster counts. All are checked against transformers. It also
counts the programs that a stream of sentences builds.
"""

import functools
import runpy
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from _timing import time_on_host
from onnxruntime.transformers import optimizer
from transformers import BertConfig, BertModel

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint

Encoder = runpy.run_path(str(Path(__file__).parents[1] / "examples/minilm.py"))["Encoder"]
SHAPES = ((1, 16), (1, 128), (8, 32), (32, 64))
CONFIG = BertConfig(
    hidden_size=384, num_hidden_layers=6, intermediate_size=1536, attn_implementation="eager"
)
ROUNDS = 7


class Embedder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        means = self.model(input_ids=ids).last_hidden_state.mean(1)
        return torch.nn.functional.normalize(means)


def sessions(embedder, folder):
    plain, fused = f"{folder}/plain.onnx", f"{folder}/fused.onnx"
    names = {"input_names": ["ids"], "dynamic_axes": {"ids": {0: "batch", 1: "length"}}}
    torch.onnx.export(embedder, (torch.ones(2, 9).long(),), plain, **names, dynamo=False)
    optimizer.optimize_model(plain, "bert", 12, 384).save_model_to_file(fused)
    return [onnxruntime.InferenceSession(path) for path in (plain, fused)]


def stream_of_sentences(encoder, peers):
    """Each length once, so that every sentence has its step recorded."""
    sentences = [[[1] * length] for length in np.random.default_rng(0).permutation(128) + 1]

    def own():
        encoder.steps.clear()
        for ids in sentences:
            encoder(ids)

    def peers_pass(peer):
        for ids in sentences:
            peer.run(None, {"ids": np.array(ids)})

    own()
    built = encoder.engine.programs_built
    race("1 x 1 to 128, each new", own, *(functools.partial(peers_pass, peer) for peer in peers))
    print(f"\nprograms: {built} after one pass, {encoder.engine.programs_built} after all")


def race(name, *sides):
    own, *others = np.array([[*map(time_on_host, sides)] for _ in range(ROUNDS)]).T / 1e3
    best = min(others, key=np.median)
    times = f"{np.median(own):.2f} | {np.median(best):.2f} | {np.median(best / own):.2f}x"
    print(f"| {name} | {times} |", flush=True)


@torch.no_grad()
def main():
    stream, embedder = dnn.Stream(dnn.Engine("cpu")), Embedder(BertModel(CONFIG)).eval()
    with tempfile.TemporaryDirectory() as folder:
        embedder.model.save_pretrained(folder)
        encoder, peers = Encoder(stream, Checkpoint(folder)), sessions(embedder, folder)
    print(f"{stream.engine}, onnxruntime {onnxruntime.__version__}\n")
    print("| sentences x tokens | ms | onnxruntime | speed |\n|---|---|---|---|")
    for shape in SHAPES:
        ids = torch.randint(CONFIG.vocab_size, shape)
        sides = [functools.partial(encoder, ids.tolist())]
        sides += [functools.partial(peer.run, None, {"ids": ids.numpy()}) for peer in peers]
        for side in sides:
            np.testing.assert_allclose(np.reshape(side(), (len(ids), -1)), embedder(ids), atol=1e-5)
        race(f"{shape[0]} x {shape[1]}", *sides)
    stream_of_sentences(encoder, peers)


if __name__ == "__main__":
    main()
