"""ResNet-50 names pictures, on dnnpy's primitives alone.

    python examples/resnet.py cat.jpg dog.png --dtype s8

docs/guides/resnet-and-minilm.md walks through this file.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc, Quant
from dnnpy.checkpoints import Checkpoint
from dnnpy.post_ops import Eltwise, Sum

sys.path.insert(0, str(Path(__file__).parent))  # runpy does not, as python does for a script.
from model_download import DownloadError, download

SIDE, CROP = 224, 0.875
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's.
BATCH_NORM = ("weight", "bias", "running_mean", "running_var")


class ResNet:
    """A transformers ResNet for images of `dims`. With `scales`, from `calibrate`, it is in s8."""

    def __init__(self, stream, checkpoint, dims, dtype="f32", scales=None):
        self.stream, self.engine, self.checkpoint = stream, stream.engine, checkpoint
        self.dtype, self.scales, self.calls, self.buffers = dtype, scales, [], {}
        self.scale_of = {}  # The scale of the values that each buffer holds by then.
        config = checkpoint.config
        if (config.get("model_type"), config.get("hidden_act", "relu")) != ("resnet", "relu"):
            raise ValueError("config.json does not describe a ResNet with relu")

        self.images = dnn.Memory(self.engine, MemoryDesc(dims, dtype, "nhwc"))
        x = self.convolution("resnet.embedder.embedder", self.images, "stem", stride=2)
        x = self.pooling("max", x, [(n + 1) // 2 for n in x.desc.dims[2:]], 3, 2, padding=1)
        for stage, depth in enumerate(config["depths"]):
            halves = stage > 0 or config.get("downsample_in_first_stage")
            for index in range(depth):
                name = f"resnet.encoder.stages.{stage}.layers.{index}"
                x = self.block(name, x, stride=2 if halves and index == 0 else 1)
        x = self.pooling("avg_include_padding", x, (1, 1), x.desc.dims[2:], dtype=dtype)
        self.logits = self.classifier(x)

        with stream.record() as self.step:
            for _, call, _ in self.calls:
                call(stream)

    def block(self, name, x, stride):
        """The last convolution adds its result to the shortcut, in place."""
        config, shortcut = self.checkpoint.config, x
        if f"{name}.shortcut.convolution.weight" in self.checkpoint.names:
            shortcut = self.convolution(f"{name}.shortcut", x, name, stride, relu=False)
        last = 2 if config["layer_type"] == "bottleneck" else 1
        strided = int(last == 2 and not config.get("downsample_in_bottleneck"))
        for i in range(last):
            x = self.convolution(f"{name}.layer.{i}", x, i, stride if i == strided else 1)
        return self.convolution(f"{name}.layer.{last}", x, shortcut)

    def convolution(self, name, src, dst, stride=1, relu=True):
        """With its batch norm folded in. `dst` is a memory to add to, or names a buffer."""
        gain, shift, mean, variance = (self.tensor(f"{name}.normalization.{n}") for n in BATCH_NORM)
        gain = gain / np.sqrt(variance + 1e-5)
        weights = self.tensor(f"{name}.convolution.weight") * gain[:, None, None, None]
        values, quants, post_ops = {"bias": shift - mean * gain}, {}, [Eltwise("relu")] * relu
        if isinstance(dst, dnn.Memory):
            post_ops.insert(0, Sum(RUNTIME if self.scales else 1))
            values |= {"post_op_0_scale": self.scale_of[dst]} if self.scales else {}
        else:
            sides = ((n - 1) // stride + 1 for n in src.desc.dims[2:])
            dst = self.buffer(dst, (src.desc.dims[0], len(weights), *sides))
        if src in self.scale_of:
            steps = np.abs(weights).max((1, 2, 3), keepdims=True, initial=1e-30) / 127
            weights, quants = np.rint(weights / steps), {"src": Quant(), "weights": Quant(0b1)}
            values |= {"src_scales": self.scale_of[src], "weights_scales": steps}
        if self.scales:
            quants["dst"] = Quant()
            values["dst_scales"] = self.scale_of[dst] = self.scales[name]
        pd = dnn.ConvolutionDesc(
            self.engine,
            src=src.desc,
            weights=MemoryDesc(weights.shape, src.desc.dtype, "any"),
            dst=dst.desc,
            bias=MemoryDesc(gain.shape, "f32"),
            attr=dnn.Attr(scales=quants, post_ops=post_ops),
            strides=stride,
            padding=weights.shape[-1] // 2,
        )
        return self.add(name, pd, src, dst, weights=weights, **values)

    def pooling(self, alg, src, sides, kernel, stride=1, padding=0, dtype=None):
        dst = self.buffer(alg, (*src.desc.dims[:2], *sides), dtype)
        pd = dnn.PoolingDesc(
            self.engine, alg, src.desc, dst.desc, kernel=kernel, strides=stride, padding=padding
        )
        if self.scales:
            self.scale_of[dst] = self.scale_of[src]
        return self.add(alg, pd, src, dst)

    def classifier(self, src):
        weights = self.tensor("classifier.1.weight")[:, :, None, None] * self.scale_of.get(src, 1)
        bias = self.tensor("classifier.1.bias")
        dst = dnn.Memory(self.engine, MemoryDesc((src.desc.dims[0], len(bias)), "f32"))
        any_layout = MemoryDesc(weights.shape, self.dtype, "any")
        pd = dnn.FullyConnectedDesc(
            self.engine, src.desc, any_layout, dst.desc, MemoryDesc(bias.shape, "f32")
        )
        return self.add("classifier", pd, src, dst, weights=weights, bias=bias)

    def tensor(self, name):
        return self.checkpoint.tensor(name).astype(np.float32)

    def buffer(self, name, dims, dtype=None):
        """The blocks of a stage share their temporaries."""
        desc = MemoryDesc(dims, dtype or ("s8" if self.scales else self.dtype), "nhwc")
        if (name, desc) not in self.buffers:
            self.buffers[name, desc] = dnn.Memory(self.engine, desc)
        return self.buffers[name, desc]

    def add(self, name, pd, src, dst, **values):
        """Uploads the constants in the layouts that the kernel chose, and binds the call."""
        constants = {
            key: dnn.Memory.from_numpy(self.engine, np.resize(x, pd.args[key].dims), pd.args[key])
            for key, x in values.items()
        }
        self.calls.append((name, pd.create().bind(src=src, dst=dst, **constants), dst))
        return dst

    def calibrate(self, images):
        """For each layer, the scale at which s8 holds all its results for these images."""
        self.images.write(self.stream, images)
        scales = {}
        for name, call, dst in self.calls:
            call(self.stream).wait()
            scales[name] = float(np.abs(dst.numpy()).max(initial=1e-3)) / 127
        return scales

    def __call__(self, images):
        self.images.write(self.stream, images)
        self.step(self.stream).wait()
        return self.logits.numpy()


def read_picture(path):
    """The middle of it, as [3, SIDE, SIDE], in the units that the model was trained on."""
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    size = [int(n * int(SIDE / CROP) / min(picture.size)) for n in picture.size]
    pixels = np.asarray(picture.resize(size, Image.Resampling.BICUBIC)) / 255
    left, top = ((n - SIDE) // 2 for n in size)
    return ((pixels[top : top + SIDE, left : left + SIDE] - MEAN) / DEVIATION).transpose(2, 0, 1)


def open_checkpoint(model):
    folder = Path(model).expanduser()
    return Checkpoint(folder if folder.is_dir() else download(model, ["config.json"]))


def run(options):
    images = np.stack([read_picture(path) for path in options.pictures])
    checkpoint, stream = open_checkpoint(options.model), dnn.Stream(dnn.Engine())
    floats = "f16" if stream.engine.kind == "gpu" else "f32"
    dtype = floats if options.dtype in (None, "s8") else options.dtype
    model = ResNet(stream, checkpoint, images.shape, dtype)
    if options.dtype == "s8":
        model = ResNet(stream, checkpoint, images.shape, dtype, model.calibrate(images))
    labels = checkpoint.config.get("id2label", {})
    for path, logits in zip(options.pictures, model(images), strict=True):
        best, odds = logits.argmax(), np.exp(logits - logits.max())
        print(f"{path}: {labels.get(str(best), best)} ({odds[best] / odds.sum():.0%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("pictures", nargs="+", metavar="PICTURE")
    add("--dtype", choices=("f32", "f16", "bf16", "s8"), help="default: f16 on a GPU, else f32")
    add("--model", default="microsoft/resnet-50", help="or a folder; default: %(default)s")
    try:
        run(parser.parse_args())
    except ModuleNotFoundError as error:
        sys.exit(f"resnet.py: {error.name} is missing: install dnnpy with its extra, 'demo'")
    except (dnn.Error, DownloadError, ValueError, OSError) as error:
        sys.exit(f"resnet.py: {error}")


if __name__ == "__main__":
    main()
