"""What quantization costs: a model's perplexity on one text, with each kind of weights.

    python benchmarks/perplexity.py                                  # f32, s8, u4 and torch
    python benchmarks/perplexity.py --weights f32 u4 model-Q4_0.gguf

A type runs examples/llama.py with that `--weights`, and a GGUF file runs it on that file. `torch`
is transformers with the default DnnpyConfig. The size is that of the linear layers and the head.

As in llama.cpp's llama-perplexity, the text is cut into chunks of 512 tokens, and the second half
of each is scored. By default it is the language reference that Python's help() shows, which
differs a little between releases. `--save-text` writes it out, for other programs.
"""

import argparse
import runpy
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
from scipy.special import logsumexp

import dnnpy as dnn

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/llama.py")))

CHUNK = 512
FIRST_SCORED = CHUNK // 2 + 1


class CountingLlama(example.Llama):
    weight_bytes = 0

    def call(self, descriptor, **fixed):
        if isinstance(descriptor, dnn.FullyConnectedDesc):
            self.weight_bytes += sum(memory.desc.nbytes for memory in fixed.values())
        return super().call(descriptor, **fixed)


def losses_of(logits, tokens):
    return logsumexp(logits, axis=1) - logits[np.arange(len(tokens)), tokens]


def with_example(path, weights, chunks, fpmath):
    """Each scored token's loss, and the bytes of the weights."""
    stream, checkpoint = dnn.Stream(dnn.Engine()), example.open_checkpoint(path)
    model = CountingLlama(stream, checkpoint, weights, CHUNK, len(chunks), fpmath)
    losses, start = [], 0
    for end in range(FIRST_SCORED, CHUNK):
        model.feed(chunks[:, start:end].tolist())
        losses.append(losses_of(model.logits.numpy(), chunks[:, end]))
        start = end
    return np.transpose(losses), model.weight_bytes


def with_transformers(folder, chunks, fpmath):
    import torch
    from transformers import AutoModelForCausalLM

    from dnnpy.torch import DnnpyConfig, Linear

    config = DnnpyConfig(fpmath=fpmath)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config
    ).requires_grad_(False)
    losses = []
    for chunk in chunks:
        logits = model(torch.tensor(chunk[None, :-1]), logits_to_keep=CHUNK - FIRST_SCORED).logits
        losses.append(losses_of(logits[0].numpy(), chunk[FIRST_SCORED:]))
    layers = (module for module in model.modules() if isinstance(module, Linear))
    packed = sum(buffer.nbytes for layer in layers for buffer in layer.buffers())
    return np.array(losses), packed + model.get_output_embeddings().weight.nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--weights", nargs="+", default=["f32", "s8", "u4", "torch"], metavar="TYPE_OR_GGUF")
    add("--model", default=example.MODEL, metavar="NAME_OR_DIR")
    add("--fpmath", metavar="MODE", help="Attr's fpmath, for the linear layers")
    add("--chunks", type=int, default=16, metavar="N", help="default: %(default)s")
    add("--text", type=Path, metavar="FILE")
    add("--save-text", type=Path, metavar="FILE")
    options = parser.parse_args()
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    if options.save_text:
        with options.save_text.open("x", encoding="utf-8") as file:
            file.write(text)
    folder = example.model_folder(options.model)
    tokens = example.Texts(folder, [text]).prompts[0]
    if not 0 < options.chunks <= len(tokens) // CHUNK:
        parser.error(f"--chunks is {options.chunks}, but the text has {len(tokens) // CHUNK}")
    chunks = np.reshape(tokens[: options.chunks * CHUNK], (-1, CHUNK))

    print("| weights | MB | perplexity | over the first row |\n|---|---|---|---|")
    first = None
    for name in options.weights:
        if name == "torch":
            losses, size = with_transformers(folder, chunks, options.fpmath)
        elif name in ("f32", "f16", "s8", "u4"):
            losses, size = with_example(folder, name, chunks, options.fpmath)
        else:
            losses, size = with_example(Path(name), "f16", chunks, options.fpmath)
        first = losses if first is None else first
        excess = losses - first
        ratio, error = np.exp(excess.mean()), excess.std() / np.sqrt(excess.size)
        cells = (
            f"{size / 1e6:.1f} | {np.exp(losses.mean()):.2f} | {ratio:.3f} ± {ratio * error:.3f}"
        )
        print(f"| {Path(name).name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
