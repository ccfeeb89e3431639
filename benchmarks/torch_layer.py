"""dnnpy.torch.Linear beside the bare primitive and F.linear: in a CUDA graph, and called eagerly.

The weights are u4 in groups of 128, and the activations bf16. `--device cpu` is a small trial run.
"""

import argparse
import copy
import functools
import time

import torch
from _timing import copies_for, in_turns, torch_timer

import dnnpy as dnn
from dnnpy.torch import replace_linears

ROUNDS = 15
EAGER_CALLS = 200
"""Few enough that the launches never wait for room in the driver's queue."""


def replayer(calls, device):
    """A function that runs the calls, and returns the microseconds for each."""

    def run_all():
        for call in calls:
            call()

    if device == "cuda":
        return torch_timer(calls)
    return lambda: host_time(run_all, device, 1) / len(calls)


def host_time(call, device, count=EAGER_CALLS):
    if device == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count * 1e6


def bare_calls(layer, x, count, is_for_any_m):
    """The primitive, bound to copies of the layer's bytes."""
    own, engine = layer.descriptor, layer.descriptor.engine
    src = dnn.Memory.from_dlpack(engine, x)
    dst = dnn.Memory(engine, dnn.MemoryDesc((len(x), layer.out_features), "bf16"))
    fixed = dnn.FullyConnectedDesc(engine, src.desc, own.args["weights"], dst.desc, attr=own.attr)
    primitive = (own if is_for_any_m else fixed).create_lazily()
    host_stream = None if x.is_cuda else dnn.Stream(engine)

    def run(bound):
        if host_stream:
            bound(host_stream).wait()
        else:
            bound(dnn.Stream.from_cuda(engine, torch.cuda.current_stream()))

    calls = []
    for _ in range(count):
        packed, offset, args = dnn.Memory.from_dlpack(engine, next(layer.buffers()).clone()), 0, {}
        for name in ("weights", "weights_scales", "weights_zero_points"):
            args[name] = packed.view(own.args[name], offset)
            offset += own.args[name].nbytes
        calls.append(functools.partial(run, primitive.bind(src=src, dst=dst, **args)))
    calls[0]()
    torch.testing.assert_close(layer(x), torch.from_dlpack(dst), rtol=0.02, atol=0.02)
    return calls


def measure(inputs, outputs, tokens, device):
    dense = torch.nn.Linear(inputs, outputs, bias=False, device=device, dtype=torch.bfloat16)
    replace_linears(holder := torch.nn.Sequential(dense), "u4")
    layer = holder[0]
    count = copies_for(inputs * outputs // 2)
    layers, floats = ([copy.deepcopy(each) for _ in range(count)] for each in (layer, dense))
    for rows in tokens:
        x = torch.randn(rows, inputs, device=device, dtype=torch.bfloat16)
        expected = x.double() @ layer.weight.double().T
        torch.testing.assert_close(layer(x).double(), expected, rtol=0.02, atol=0.02)
        sides = [[functools.partial(each, x) for each in side] for side in (layers, floats)]
        sides += [bare_calls(layer, x, count, is_for_any_m) for is_for_any_m in (True, False)]
        ours, bf16, bare, fixed = in_turns([replayer(calls, device) for calls in sides], ROUNDS)
        print(
            f"{inputs} x {outputs}, M = {rows}, in a graph: layer {ours:.1f} µs, bare primitive "
            f"{bare:.1f} ({ours / bare - 1:+.1%}), one made for this M {fixed:.1f} "
            f"({ours / fixed - 1:+.1%}), bf16 {bf16:.1f}",
            flush=True,
        )
    x = torch.randn(1, 1, inputs, device=device, dtype=torch.bfloat16)
    calls = lambda: layer(x), lambda: dense(x), lambda: torch.nn.functional.linear(x, dense.weight)
    ours, module, function = in_turns(
        [functools.partial(host_time, c, device) for c in calls], ROUNDS
    )
    print(
        f"{inputs} x {outputs}, eager host time: layer {ours:.1f} µs, nn.Linear {module:.1f}, "
        f"F.linear {function:.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--layers", nargs="+", metavar="KxN")
    parser.add_argument("--tokens", nargs="+", type=int)
    options = parser.parse_args()
    is_gpu = options.device == "cuda"
    for shape in options.layers or (["4096x4096", "4096x14336"] if is_gpu else ["256x256"]):
        tokens = options.tokens or ([1, 16, 70, 300, 1100, 2048] if is_gpu else [1, 16])
        with torch.no_grad():
            measure(*map(int, shape.split("x")), tokens, options.device)


if __name__ == "__main__":
    main()
