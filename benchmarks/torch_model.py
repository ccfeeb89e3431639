"""transformers' Llama at 8B shapes, compiled, with a static cache: dnnpy, bf16 and torch's int4.

Each side has its own process and empty caches. They load and compile together, and are then timed
one at a time, so the default sides need about 70 GB. `--device cpu` is a small trial run.
"""

import argparse
import gc
import multiprocessing
import os
import statistics
import tempfile
import time

import torch
import torch._inductor.config
import transformers.modeling_utils
from transformers.masking_utils import sdpa_mask

from dnnpy.torch import DnnpyConfig

GROUP = 128
SHAPES = {
    "cuda": {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    "cpu": {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 256},
}
CONFIGS = {
    "bf16": None,
    "int4": None,
    "dnnpy": DnnpyConfig("u4", GROUP),
    "dnnpy-attention": DnnpyConfig("u4", GROUP),
    "dnnpy-head": DnnpyConfig("u4", GROUP, head="u8"),
}
SIDES = "bf16:1 int4:1 dnnpy:1 dnnpy-attention:1 bf16:16 dnnpy:16 dnnpy-attention:16".split()


class TorchInt4(torch.nn.Module):
    """torch's own 4-bit kernel, which torchao uses too."""

    def __init__(self, weight):
        super().__init__()
        groups = weight.float().unflatten(1, (-1, GROUP))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales = (high - low) / 15
        codes = ((groups - low) / scales).round().flatten(1).int()
        if weight.is_cuda:
            pairs = (codes[:, 0::2] << 4 | codes[:, 1::2]).byte()
            self.register_buffer("packed", torch._convert_weight_to_int4pack(pairs, 8))
        else:
            self.register_buffer("packed", torch._convert_weight_to_int4pack_for_cpu(codes, 1))
        parameters = torch.cat((scales, low + 8 * scales), 2).transpose(0, 1)
        self.register_buffer("scales", parameters.bfloat16().contiguous())

    def forward(self, x):
        aten = torch.ops.aten
        kernel = aten._weight_int4pack_mm if x.is_cuda else aten._weight_int4pack_mm_for_cpu
        rows = kernel(x.reshape(-1, x.shape[-1]), self.packed, GROUP, self.scales)
        return rows.view(*x.shape[:-1], -1)


def grouped_attention(module, query, key, value, attention_mask, scaling, **_):
    """For one new token. The heads that share keys are rows of one query, so no key is copied."""
    rows = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    attend = torch.nn.functional.scaled_dot_product_attention
    result = attend(rows, key, value, attention_mask, scale=scaling)
    return result.reshape(len(query), 1, -1, query.shape[-1]), None


def random_state(config, device):
    """Every block gets the first one's floats, so that they are never all there at once."""
    with torch.device("meta"):
        shapes = {k: v.shape for k, v in transformers.LlamaForCausalLM(config).state_dict().items()}
    torch.manual_seed(0)
    made, state = {}, {}
    for name, shape in shapes.items():
        if (role := name.split(".")[-2]) not in made:
            tensor = torch.ones(shape, device=device, dtype=torch.bfloat16)
            made[role] = tensor.normal_(std=0.005) if len(shape) == 2 else tensor
        state[name] = made[role]
    return state


def load(kind, options):
    transformers.AttentionInterface.register("grouped", grouped_attention)
    transformers.AttentionMaskInterface.register("grouped", sdpa_mask)
    shapes = SHAPES[options.device]
    heads = shapes["hidden_size"] // 128 if options.device == "cuda" else 8
    config = transformers.LlamaConfig(
        **shapes,
        num_hidden_layers=options.blocks or (32 if options.device == "cuda" else 2),
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
    )
    state = random_state(config, options.device)
    # It would reserve room for the whole model again, and in floats for torch's int4 too.
    transformers.modeling_utils.caching_allocator_warmup = lambda *_: None
    start = clock(options.device)
    model = transformers.LlamaForCausalLM.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=torch.bfloat16,
        device_map=options.device,
        attn_implementation="dnnpy" if kind == "dnnpy-attention" else options.attention,
        quantization_config=CONFIGS[kind],
    )
    for name, module in list(model.model.layers.named_modules()):
        if type(module) is torch.nn.Linear and kind == "int4":
            model.model.layers.set_submodule(name, TorchInt4(module.weight))
        elif type(module) is torch.nn.Linear:
            module.weight = torch.nn.Parameter(module.weight.clone())
    return model, clock(options.device) - start


def clock(device):
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def free_unused():
    gc.collect()
    torch.cuda.empty_cache()


@torch.no_grad()
def run_side(side, options, folder, pipe):
    for name in ("DNNPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[name] = os.path.join(folder, side.replace(":", "-"), name)
    torch._inductor.config.compile_threads = 1
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    kind, batch = side.split(":")
    model, seconds = load(kind, options)
    free_unused()
    print(f"{side}: loaded, with any quantizing and packing, in {seconds:.1f} s", flush=True)

    cache = transformers.StaticCache(config=model.config, max_cache_len=options.cache)
    tokens = torch.arange(int(batch), device=options.device)[:, None] + 3

    def step(tokens):
        logits = model(tokens, past_key_values=cache, use_cache=True).logits
        return logits, logits.argmax(-1)

    start = clock(options.device)
    step(tokens)  # It allocates the cache.
    print(f"{side}: the first eager step took {clock(options.device) - start:.1f} s", flush=True)
    backend = {"mode": "reduce-overhead"} if options.device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(step, fullgraph=True, dynamic=False, **backend)

    def decode(steps):
        cache.reset()
        start = clock(options.device)
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            tokens.copy_(compiled(tokens)[1])
        return (clock(options.device) - start) / steps * 1000

    first = tokens.clone()
    start = clock(options.device)
    decode(4)
    print(f"{side}: compiled in {clock(options.device) - start:.0f} s", flush=True)
    cache.reset()
    torch.compiler.cudagraph_mark_step_begin()
    logits = compiled(tokens.copy_(first))[0].float().cpu().numpy()
    free_unused()
    pipe.send("ready")
    pipe.recv()
    milliseconds = statistics.median(decode(min(options.cache, 64)) for _ in range(5))
    allocated = torch.cuda.memory_allocated() if options.device == "cuda" else 0
    pipe.send((milliseconds, allocated, logits))
    if options.profile:
        print_profile(side, lambda: decode(8), 8)
    pipe.send("done")
    pipe.recv()


def print_profile(side, work, steps):
    with torch.profiler.profile() as profile:
        work()
    kernels = [e for e in profile.key_averages() if e.device_type.name == "CUDA"]
    for event in sorted(kernels, key=lambda event: -event.self_device_time_total)[:12]:
        each = (
            f"{event.self_device_time_total / steps:7.0f} µs in {event.count // steps:3} launches"
        )
        print(f"  {side}: {each} a step, {event.key[:70]}", flush=True)


def receive(pipe, seconds):
    """None if the side has failed, or is late."""
    try:
        return pipe.recv() if pipe.poll(max(seconds, 0)) else None
    except (EOFError, OSError):
        return None


def report(side, results):
    milliseconds, allocated, logits = results[side]
    batch = side.partition(":")[2]
    line = f"{side}: {milliseconds:.2f} ms a step, {int(batch) * 1000 / milliseconds:.0f} tokens/s"
    line += f", {allocated / 1e9:.2f} GB of tensors"
    if (bf16 := results.get(f"bf16:{batch}")) and not side.startswith("bf16"):
        pair = (torch.tensor(array).flatten() for array in (logits, bf16[2]))
        line += f"; against bf16: {bf16[0] / milliseconds:.2f}x the speed, "
        line += f"{allocated / max(bf16[1], 1):.3f} of the memory, "
        line += f"logits' cosine {torch.cosine_similarity(*pair, 0):.3f}"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=SHAPES, default="cuda")
    parser.add_argument("--sides", nargs="+", default=SIDES, metavar="KIND:BATCH")
    parser.add_argument("--blocks", type=int, help="fewer than 32 compile sooner")
    parser.add_argument("--cache", type=int, default=128, help="the static cache's length")
    parser.add_argument("--attention", choices=("sdpa", "grouped", "dnnpy"), default="sdpa")
    parser.add_argument("--profile", action="store_true", help="list the longest kernels")
    parser.add_argument("--timeout", type=float, default=300, help="seconds to load and compile")
    options = parser.parse_args()
    context, workers, results = multiprocessing.get_context("spawn"), {}, {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for side in options.sides:
            ours, theirs = context.Pipe()
            process = context.Process(target=run_side, args=(side, options, folder, theirs))
            process.start()
            theirs.close()
            workers[side] = process, ours
        deadline = time.monotonic() + options.timeout
        for side, (process, pipe) in list(workers.items()):
            if not receive(pipe, deadline - time.monotonic()):
                print(f"{side}: failed, or ran out of time", flush=True)
                process.kill()
                process.join()
                del workers[side]
        for side, (process, pipe) in workers.items():
            pipe.send("go")
            if result := receive(pipe, 60):
                results[side] = result
                report(side, results)
                receive(pipe, 30)
            else:
                print(f"{side}: failed while it was timed", flush=True)
            free = torch.cuda.mem_get_info()[0] if options.device == "cuda" else 0
            process.kill()
            process.join()
            if free:
                held = (torch.cuda.mem_get_info()[0] - free) / 1e9
                print(f"{side}: its whole process held {held:.2f} GB of the GPU", flush=True)


if __name__ == "__main__":
    main()
