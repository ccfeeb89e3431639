"""Layers of ResNet-50 and MobileNet, with a bias and a relu, each checked against torch.

    python benchmarks/convolution.py gpu    # bf16, batch 64, beside cuDNN, in CUDA graphs
    python benchmarks/convolution.py cpu    # f32, batch 1, beside torch's oneDNN

Both sides are channels-last. torch gets no bias and no relu to compute, since it cannot fuse them.
"""

import argparse
import functools

import torch
from _timing import call_timer, in_turns, time_on_host, torch_timer

import dnnpy as dnn

LAYERS = {
    "7x7 stem": (3, 64, 224, 7, 2, 1),
    "3x3, 64 at 56": (64, 64, 56, 3, 1, 1),
    "3x3, 128 at 28": (128, 128, 28, 3, 1, 1),
    "3x3, 256 at 14": (256, 256, 14, 3, 1, 1),
    "3x3, 512 at 7": (512, 512, 7, 3, 1, 1),
    "1x1, 256 to 64 at 56": (256, 64, 56, 1, 1, 1),
    "1x1, 256 to 1024 at 14": (256, 1024, 14, 1, 1, 1),
    "depthwise, 144 at 56": (144, 144, 56, 3, 1, 144),
}
"""Inputs, outputs, the image's side, the kernel's, the stride and the groups."""


def measure(engine, inputs, outputs, side, kernel, stride, groups):
    on_gpu = engine.kind == "gpu"
    stream = (
        dnn.Stream.from_cuda(engine, torch.cuda.current_stream()) if on_gpu else dnn.Stream(engine)
    )
    batch, dtype, device = (64, torch.bfloat16, "cuda") if on_gpu else (1, torch.float32, "cpu")
    src, weights = (
        torch.randn(dims, device=device).to(dtype, memory_format=torch.channels_last)
        for dims in ((batch, inputs, side, side), (outputs, inputs // groups, kernel, kernel))
    )
    peer = functools.partial(torch.conv2d, src, weights, None, stride, kernel // 2, 1, groups)
    bias, dst = torch.randn(outputs, device=device), peer().fill_(torch.nan)
    exact = torch.conv2d(src[-1:].double(), weights.double(), bias.double(), *peer.args[3:]).relu()

    tensors = {"src": src, "weights": weights.unflatten(0, (groups, -1)), "dst": dst, "bias": bias}
    args = {name: dnn.Memory.from_dlpack(engine, tensor) for name, tensor in tensors.items()}
    descs = {name: memory.desc for name, memory in args.items()}
    descs["weights"] = dnn.MemoryDesc(descs["weights"].dims, descs["weights"].dtype, "any")
    relu = dnn.Attr(post_ops=[dnn.post_ops.Eltwise("relu")])
    pd = dnn.ConvolutionDesc(engine, **descs, attr=relu, strides=stride, padding=kernel // 2)
    args["weights"] = dnn.reorder(stream, args["weights"], pd.args["weights"])
    stream.wait()
    bound = pd.create().bind(**args)
    bound(stream).wait()
    error = ((dst[-1:] - exact).abs() / (exact + exact.std())).max()
    if not error < (2**-7 if on_gpu else 2**-16):
        raise SystemExit(f"{pd} is wrong by {error:.2g} of a typical value")
    if on_gpu:
        return pd.impl, *in_turns([call_timer(stream, [bound]), torch_timer([peer])])
    sides = lambda: bound(stream).wait(), peer
    return pd.impl, *in_turns([functools.partial(time_on_host, side) for side in sides], 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", choices=("gpu", "cpu"))
    device = parser.parse_args().device
    torch.backends.cudnn.benchmark = True
    engine = dnn.Engine(device, runtime="cuda" if device == "gpu" else "opencl")
    print(f"{engine}, torch {torch.__version__}\n\n| layer | kernel | µs | torch | speed |")
    print("|---" * 5 + "|")
    for name, layer in LAYERS.items():
        impl, own, theirs = measure(engine, *layer)
        print(f"| {name} | {impl} | {own:.0f} | {theirs:.0f} | {theirs / own:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
