"""examples/resnet.py and minilm.py against transformers, on small models with random weights."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def randomized(model, folder):
    """Norms and biases start as ones and zeros, which would hide a mistake in them."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*(0.5, 1.5) if name.endswith(("weight", "var")) else (-0.3, 0.3))
    model.save_pretrained(folder)
    return model.double().eval().requires_grad_(False)


def resnet(folder, kind):
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2]}
    config = transformers.ResNetConfig(**sizes, layer_type=kind, num_labels=10)
    return randomized(transformers.ResNetForImageClassification(config), folder)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["bottleneck", "basic"])
def test_resnet_gives_transformers_logits(stream, rng, tmp_path, kind):
    model, images = resnet(tmp_path, kind), rng.normal(size=(2, 3, 40, 36)).astype(np.float32)
    expected, net = model(torch.tensor(images).double()).logits.numpy(), example("resnet")["ResNet"]
    floats = net(stream, Checkpoint(tmp_path), images.shape)
    np.testing.assert_allclose(floats(images), expected, atol=1e-5 * abs(expected).max())
    integers = net(stream, Checkpoint(tmp_path), images.shape, "f32", floats.calibrate(images))
    np.testing.assert_allclose(integers(images), expected, atol=0.03 * abs(expected).max())


def test_a_picture_is_read_as_transformers_reads_it(rng, tmp_path):
    picture = Image.fromarray(rng.integers(0, 256, (300, 411, 3), np.uint8))
    picture.save(tmp_path / "noise.png")
    processor = transformers.ConvNextImageProcessorPil(
        size={"shortest_edge": 224}, crop_pct=0.875, resample=3,
        image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225],
    )  # fmt: skip
    pixels = example("resnet")["read_picture"](tmp_path / "noise.png")
    np.testing.assert_allclose(pixels, processor(picture)["pixel_values"][0], atol=1e-5)


def test_a_file_that_is_no_picture_is_named(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["resnet.py", __file__])
    with pytest.raises(SystemExit, match=r"test_encoders\.py"):
        example("resnet")["main"]()


def test_minilm_gives_transformers_vectors_and_builds_no_more_for_new_lengths(rng, tmp_path):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=64, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=128, initializer_range=0.2,
    )  # fmt: skip
    model, engine = randomized(transformers.BertModel(config), tmp_path), dnn.Engine()
    encoder = example("minilm")["Encoder"](dnn.Stream(engine), Checkpoint(tmp_path))
    built = engine.programs_built
    for lengths in ([1], [7, 3, 19], [2, 19, 11], [40, 33], [70, 70], [5, 19, 1]):
        sentences = [rng.integers(0, 50, length).tolist() for length in lengths]
        means = [model(torch.tensor([ids])).last_hidden_state.mean(1) for ids in sentences]
        expected = torch.nn.functional.normalize(torch.cat(means)).numpy()
        np.testing.assert_allclose(encoder(sentences), expected, atol=1e-5)
    assert engine.programs_built == built <= 80
