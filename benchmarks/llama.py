"""Greedy decoding by examples/llama.py beside transformers, in one run on one device.

    python benchmarks/llama.py       # SmolLM2-135M; on a CPU, transformers is in f32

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

import dnnpy as dnn

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/llama.py")))


def our_side(stream, options):
    context = options.prompt_tokens + options.tokens + 1
    checkpoint = example.Checkpoint(example.model_folder(options.model))
    model = example.Llama(stream, checkpoint, options.weights, context)

    def generate(prompt, count):
        model.lengths[:] = 0
        return model.generate([prompt], count)

    return {f"dnnpy {options.weights}": generate}


def their_sides(on_gpu, options):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    device, dtype = ("cuda", "bfloat16") if on_gpu else ("cpu", "float32")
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
    stream = dnn.Stream(dnn.Engine())
    device = stream.engine.device
    print(f"{options.model} on {device.name}, {device.platform.name}", flush=True)
    sides = our_side(stream, options) | their_sides(stream.engine.kind == "gpu", options)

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
