"""examples/llama.py beside llama.cpp on the CPU: a prompt, and greedy decoding after it.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
    python benchmarks/llama.py SmolLM2-135M-Instruct-Q4_0.gguf

llama.cpp runs the file, with and without its flash attention, and the faster counts. It quantizes
activations to int8, so dnnpy runs both with fpmath="s8" and without. Each side brings every token
to the host before it starts the next. The sides take turns, and each one's median round counts.
"""

import argparse
import itertools
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import llama_cpp
import numpy as np

import dnnpy as dnn

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/llama.py")))
REST_SECONDS = 0.1  # For the last side's threads to stop spinning.


def our_side(stream, path, fpmath, context):
    checkpoint = example.open_checkpoint(example.model_folder(path))
    model = example.Llama(stream, checkpoint, "u4", context, fpmath=fpmath)

    def generate(prompt, count):
        model.lengths[:] = 0
        return model.generate([prompt], count)

    return generate


def their_side(path, flash_attention, threads, context):
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attention}
    model = llama_cpp.Llama(path, n_ctx=context, verbose=False, **settings)

    def generate(tokens, count):
        model.reset()
        for _ in range(count):
            model.eval(tokens)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield tokens

    return generate


def speeds(generate, prompt, count):
    """Tokens per second: of the prompt, and after it."""
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    times = [time.perf_counter() for _ in generate(prompt, count + 1)]
    return len(prompt) / (times[0] - start), count / (times[-1] - times[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("gguf", help="the model, for llama.cpp")
    add("--models", nargs="+", help="for dnnpy; floats become u4. The default is the same file.")
    add("--prompt-tokens", type=int, nargs="+", default=[32, 512])
    add("--tokens", type=int, default=64)
    add("--rounds", type=int, default=5)
    options = parser.parse_args()
    stream, context = dnn.Stream(dnn.Engine("cpu")), max(options.prompt_tokens) + options.tokens + 1
    device = stream.engine.device
    print(f"{device.name}, {device.max_compute_units} cores, {device.platform.name}")
    print(llama_cpp.llama_print_system_info().decode(), flush=True)
    theirs = {
        f"llama.cpp, flash_attn={flash}": their_side(
            options.gguf, flash, device.max_compute_units, context
        )
        for flash in (False, True)
    }
    ours = {
        f"dnnpy, {Path(path).name}, {fpmath}": our_side(stream, path, fpmath, context)
        for path, fpmath in itertools.product(options.models or [options.gguf], ("s8", "strict"))
    }
    sides = theirs | ours
    for length in options.prompt_tokens:
        prompt = list(range(100, 100 + length))
        rounds = [
            [speeds(generate, prompt, options.tokens) for generate in sides.values()]
            for _ in range(options.rounds + 1)
        ]
        medians = np.median(rounds[1:], axis=0)
        best = medians[: len(theirs)].max(axis=0)
        print(f"\nA prompt of {length} tokens, and then {options.tokens}, in tokens per second:")
        for name, own in zip(sides, medians, strict=True):
            cells = (
                f"{speed:7.0f} {speed / peer:5.2f}x" for speed, peer in zip(own, best, strict=True)
            )
            print(f"    {name:56}", *cells, flush=True)


if __name__ == "__main__":
    main()
