"""A Llama-like model in 4 bits, split over processes as Megatron-LM splits it.

    torchrun --standalone --nproc-per-node=2 examples/tensor_parallel.py --model NAME --device cpu

Each process keeps some attention heads and a part of each MLP, and they add up their results twice
a block. `--device cuda` gives each process a GPU, and uses NCCL; that has not been run.
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from dnnpy.torch import DnnpyConfig, Linear

BY_OUTPUTS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
BY_INPUTS = ("o_proj", "down_proj")


def add_up(layer: Linear, arguments: object, partial: torch.Tensor) -> None:
    dist.all_reduce(partial)


def split(model: torch.nn.Module, rank: int, world_size: int) -> None:
    heads = model.config.num_key_value_heads
    if heads % world_size:
        raise SystemExit(f"the model's {heads} key heads do not split over {world_size} processes")
    for name in [name for name, module in model.named_modules() if isinstance(module, Linear)]:
        if not name.endswith(BY_OUTPUTS + BY_INPUTS):
            raise SystemExit(f"{name} is not a layer of a Llama-like model")
        part = model.get_submodule(name).shard(int(name.endswith(BY_INPUTS)), rank, world_size)
        if name.endswith(BY_INPUTS):
            part.register_forward_hook(add_up)
        model.set_submodule(name, part)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True, help="a float or quantized model, or its folder")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--token-ids", type=int, nargs="+", help="instead of a prompt")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate")
    parser.add_argument("--logits", help="a file for the prompt's logits")
    options = parser.parse_args()
    device = torch.device("cpu")
    if options.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")

    # It is split on the host, so that no GPU has to hold it whole.
    model = AutoModelForCausalLM.from_pretrained(options.model, quantization_config=DnnpyConfig())
    split(model, dist.get_rank(), dist.get_world_size())
    model.to(device)

    tokenizer = None if options.token_ids else AutoTokenizer.from_pretrained(options.model)
    prompt = torch.tensor([options.token_ids or tokenizer.encode(options.prompt)], device=device)
    with torch.no_grad():
        logits = model(prompt).logits
    tokens = model.generate(prompt, max_new_tokens=options.tokens, do_sample=False)[0]
    if dist.get_rank() == 0:
        print(tokenizer.decode(tokens) if tokenizer else tokens.tolist())
        if options.logits:
            torch.save(logits.cpu(), options.logits)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
