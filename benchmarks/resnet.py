"""examples/resnet.py, as one recorded step, beside the same ResNet-50 in another library.

    python benchmarks/resnet.py gpu    # f16 and s8, beside torch and cuDNN in a CUDA graph
    python benchmarks/resnet.py cpu    # f32 and s8, beside onnxruntime in f32

The weights are random, and the peer has its batch norms folded too. The logits of both sides are
checked against transformers' in f32.
"""

import argparse
import copy
import functools
import io
import runpy
import tempfile
from pathlib import Path

import numpy as np
import torch
from _timing import call_timer, time_on_host, torch_timer
from torch.nn.utils import fuse_conv_bn_eval
from transformers import ResNetConfig, ResNetForImageClassification

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint

ResNet = runpy.run_path(str(Path(__file__).parents[1] / "examples/resnet.py"))["ResNet"]
# The largest error, over the largest logit.
TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "s8": 1e-1}


class Folded(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model)
        for layer in list(self.model.modules()):
            if hasattr(layer, "normalization"):
                layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.normalization)
                layer.normalization = torch.nn.Identity()

    def forward(self, images):
        return self.model(images).logits


def torch_side(model, images):
    torch.backends.cudnn.benchmark = True
    kind = {"device": "cuda", "dtype": torch.half, "memory_format": torch.channels_last}
    run = functools.partial(Folded(model).to(**kind), images.to(**kind))
    return run().float().cpu().numpy(), torch_timer([run])


def onnxruntime_side(model, images):
    import onnxruntime

    file = io.BytesIO()
    torch.onnx.export(Folded(model), (images,), file, input_names=["images"], dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    run = functools.partial(session.run, None, {"images": images.numpy()})
    return run()[0], lambda: time_on_host(run)


def our_side(net, images):
    def run(stream):
        for _, call, _ in net.calls:
            call(stream)

    logits = net(images.numpy())
    if net.engine.kind == "gpu":
        return logits, call_timer(net.stream, [run])
    return logits, lambda: time_on_host(lambda: net.step(net.stream).wait())


def race(stream, model, checkpoint, batch, rounds):
    on_gpu, images = stream.engine.kind == "gpu", torch.randn(batch, 3, 224, 224)
    dtype, peer = ("f16", torch_side) if on_gpu else ("f32", onnxruntime_side)
    floats = ResNet(stream, checkpoint, images.shape, dtype)
    integers = ResNet(stream, checkpoint, images.shape, dtype, floats.calibrate(images.numpy()))
    sides = {
        (peer.__name__.removesuffix("_side"), dtype): peer(model, images),
        ("dnnpy", dtype): our_side(floats, images),
        ("dnnpy", "s8"): our_side(integers, images),
    }
    expected = model(images[-1:]).logits.numpy()
    times = np.array([[timer() for _, timer in sides.values()] for _ in range(rounds)]).T
    for ((name, kind), (logits, _)), own in zip(sides.items(), times, strict=True):
        error = np.abs(logits[-1:] - expected).max() / np.abs(expected).max()
        if not error < TOLERANCES[kind]:
            raise SystemExit(f"{name} in {kind} is wrong by {error:.2g} of the largest logit")
        figures = f"{np.median(own) / 1e3:.2f} | {np.median(times[0] / own):.2f}x | {error:.1e}"
        print(f"| {batch} | {name}, {kind} | {figures} |", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", choices=("gpu", "cpu"))
    parser.add_argument("--batches", type=int, nargs="+", help="default: 1, and 64 or 8")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    on_gpu = options.device == "gpu"
    stream = dnn.Stream(dnn.Engine(options.device, runtime="cuda" if on_gpu else "opencl"))
    torch.manual_seed(0)
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()
    print(f"{stream.engine}\n\n| batch | side | ms | speed | error |\n{'|---' * 5}|")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for batch in options.batches or (1, 64 if on_gpu else 8):
            race(stream, model, Checkpoint(folder), batch, options.rounds)


if __name__ == "__main__":
    main()
