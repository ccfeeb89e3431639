"""Greedy decoding by examples/llama.py beside transformers, in one run on one device.

    python benchmarks/llama.py                   # SmolLM2-135M; on a CPU, transformers is in f32
    python benchmarks/llama.py --model llama-3-8b-shapes     # random weights; on a GPU, in bf16

Each side gets the same prompt, and brings every token to the host before it starts the next.
The sides take turns, and each one's median round counts. transformers runs eagerly, with
whichever of its attention implementations is faster.
"""

import argparse
import runpy
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyopencl as cl

import dnnpy as dnn
from dnnpy.checkpoints import QuantizedWeights

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/llama.py")))

RANDOM_MODEL = "llama-3-8b-shapes"
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}


class RandomLlama(example.Llama):
    """u4 in groups of 128. Any bytes are valid packed weights, so they are made on the device."""

    def __init__(self, stream, config, context):
        rng, width = np.random.default_rng(0), config["hidden_size"]
        embeddings = np.broadcast_to(rng.random(width, "f4") - 0.5, (config["vocab_size"], width))
        checkpoint = SimpleNamespace(
            config=config,
            names=(),
            layers=(),
            tensor=lambda name: embeddings if "embed" in name else np.ones(width, np.float16),
        )
        self.noise = dnn.Memory.from_numpy(stream.engine, rng.integers(0, 256, 2**24, np.uint8))
        super().__init__(stream, checkpoint, "u4", context)

    def linear(self, names, src, dst, *post_ops):
        shape, u4 = (dst.dims[1], src.dims[1]), dnn.DType.u4.numpy
        groups = (shape[0], shape[1] // 128)
        arrays = np.empty(shape, u4), np.ones(groups, np.float16), np.zeros(groups, u4)
        weights = QuantizedWeights(*arrays, group_size=128)
        attr = weights.attr(post_ops=post_ops)
        pd = dnn.FullyConnectedDesc(self.engine, src, weights.desc, dst, attr=attr)
        names = ("weights", "weights_zero_points", "weights_scales")
        args = {name: dnn.Memory(self.engine, pd.args[name]) for name in names}
        *codes, scales = (memory.buffer for memory in args.values())
        queue, noise = self.stream.queue, self.noise.buffer
        for buffer in codes:
            for start in range(0, buffer.size, noise.size):
                count = min(noise.size, buffer.size - start)
                cl.enqueue_copy(queue, buffer, noise, dst_offset=start, byte_count=count)
        cl.enqueue_fill_buffer(queue, scales, np.float16(0.002), 0, scales.size)
        return example.binder(pd, **args)


def our_side(stream, options):
    context = options.prompt_tokens + options.tokens + 1
    if options.model == RANDOM_MODEL:
        model = RandomLlama(stream, LLAMA_3_8B, context)
    else:
        checkpoint = example.Checkpoint(example.model_folder(options.model))
        model = example.Llama(stream, checkpoint, options.weights, context)

    def generate(prompt, count):
        model.length = 0
        return model.generate(prompt, count)

    return {f"dnnpy {options.weights}": generate}


def their_sides(on_gpu, options):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

    device, dtype = ("cuda", "bfloat16") if on_gpu else ("cpu", "float32")
    if options.model == RANDOM_MODEL:
        with torch.device(device):
            config = AutoConfig.for_model(**LLAMA_3_8B)
            model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)

    def side(attention):
        @torch.inference_mode()
        def generate(prompt, count):
            model.set_attn_implementation(attention)
            tokens, cache = torch.tensor([prompt], device=device), DynamicCache()
            for _ in range(count):
                tokens = model(tokens, None, None, cache, logits_to_keep=1).logits.argmax(-1)
                yield tokens.item()

        return generate

    return {f"transformers {dtype}, {name} attention": side(name) for name in ("sdpa", "eager")}


def time_round(generate, prompt, count):
    """Seconds to the first token, and the tokens per second after it."""
    start = time.perf_counter()
    times = [time.perf_counter() for _ in generate(prompt, count + 1)]
    return times[0] - start, count / (times[-1] - times[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=example.MODEL)
    parser.add_argument("--weights", choices=("f32", "f16", "s8", "u4"), default="u4")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.model == RANDOM_MODEL and options.weights != "u4":
        parser.error(f"{RANDOM_MODEL} has u4 weights only")
    stream = dnn.Stream(dnn.Engine())
    device = stream.engine.device
    print(f"{options.model} on {device.name}, {device.platform.name}", flush=True)
    sides = our_side(stream, options) | their_sides(device.type & cl.device_type.GPU, options)

    prompt = list(range(100, 100 + options.prompt_tokens))
    for generate in sides.values():
        time_round(generate, prompt, 2)
    speeds = {name: [] for name in sides}
    for _ in range(options.rounds):
        for name, generate in sides.items():
            wait, speed = time_round(generate, prompt, options.tokens)
            speeds[name].append(speed)
            print(f"{name:42} {speed:7.1f} tokens/s, prompt in {wait * 1000:6.1f} ms", flush=True)
    ours, *theirs = (statistics.median(rounds) for rounds in speeds.values())
    print(f"{ours:.1f} against {max(theirs):.1f} tokens/s: {ours / max(theirs):.2f}x")


if __name__ == "__main__":
    main()
