"""Loads transformers' models through DnnpyConfig."""

import numpy as np
from checkpoint_harness import pack
from torch_harness import GROUP
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from dnnpy.torch import DnnpyConfig


def auto(kind):
    return AutoModelForMaskedLM if kind == "bert" else AutoModelForCausalLM


def load(folder, config=None, device="cpu", kind="llama", **options):
    model, report = auto(kind).from_pretrained(
        folder,
        quantization_config=config or DnnpyConfig("u4", GROUP),
        device_map=device,
        output_loading_info=True,
        **options,
    )
    assert not any(report.values()), report
    return model


def awq_layer(rng, outputs, inputs):
    codes, zeros = (rng.integers(0, 16, (rows, outputs)) for rows in (inputs, inputs // GROUP))
    scales = rng.uniform(0.001, 0.01, zeros.shape).astype(np.float16)
    order = np.arange(outputs).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    tensors = {"qweight": pack(codes[:, order]), "qzeros": pack(zeros[:, order]), "scales": scales}
    return tensors, ((codes - zeros.repeat(GROUP, 0)) * scales.repeat(GROUP, 0).astype(float)).T
