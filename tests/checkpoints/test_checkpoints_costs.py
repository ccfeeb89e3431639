"""The memory that an importer takes, and the work that a layer takes."""

import functools
import sys
import tracemalloc

import numpy as np
import pytest
from checkpoint_harness import GPTQ, random_gptq, save_folder

from dnnpy import checkpoints

OC, IC, GROUPS = 512, 2048, 64


def importer(kind, rng):
    """A call of an importer, with its tensors as keywords."""

    def words(*shape):
        return rng.integers(0, 2**32, shape, np.uint32)

    name, _, variant = kind.partition(" ")
    bits = 8 if variant == "8-bit" else 4
    scales, per_word = np.ones((GROUPS, OC), np.float16), 32 // bits
    g_idx = rng.permutation(np.arange(IC) // 32) if variant == "act-order" else None
    if name == "gptq":
        arguments = {"qweight": words(IC // per_word, OC), "qzeros": words(GROUPS, OC // per_word)}
        if variant == "symmetric":
            arguments["qzeros"][:] = 0x8888_8888
        arguments |= {"scales": scales, "g_idx": g_idx, "checkpoint_format": "gptq_v2"}
        arguments |= {"group_size": 32, "bits": bits}
    elif name == "awq":
        arguments = {"qweight": words(IC, OC // 8), "qzeros": words(GROUPS, OC // 8)}
        arguments |= {"scales": scales, "group_size": 32}
    elif name == "compressed_tensors":
        arguments = {"weight_packed": words(OC, IC // per_word), "weight_scale": scales.T}
        arguments |= {"weight_shape": np.array([OC, IC]), "weight_g_idx": g_idx}
        arguments |= {"group_size": 32, "bits": bits}
    elif name == "matmul_nbits":
        arguments = {"B": words(OC, GROUPS, bits).view(np.uint8), "scales": scales.T}
        arguments |= {"g_idx": g_idx, "K": IC, "N": OC, "block_size": 32, "bits": bits}
    else:
        size = {"Q4_0": 18, "Q4_1": 20, "Q8_0": 34, "MXFP4": 17, "Q4_K": 18}[variant]  # For 32.
        arguments = {"data": np.zeros((OC, GROUPS * size), np.uint8), "tensor_type": variant}
    return functools.partial(getattr(checkpoints, f"from_{name}"), **arguments)


@pytest.mark.parametrize(
    "kind",
    [
        "awq",
        "gptq symmetric",
        *(f"gguf {kind}" for kind in ("Q4_0", "Q4_1", "Q8_0", "MXFP4", "Q4_K")),
        *(
            f"{name} {variant}"
            for name in ("gptq", "compressed_tensors", "matmul_nbits")
            for variant in ("4-bit", "8-bit", "act-order")
        ),
    ],
)
def test_an_importer_takes_at_most_three_times_its_input(rng, kind):
    call = importer(kind, rng)
    given = sum(getattr(value, "nbytes", 0) for value in call.keywords.values())
    call()  # numpy imports some of its parts on their first use.
    tracemalloc.start()
    try:
        assert call().shape == (OC, IC)
        assert tracemalloc.get_traced_memory()[1] <= 3 * given
    finally:
        tracemalloc.stop()


def test_a_layer_takes_the_same_work_in_a_larger_model(tmp_path, rng):
    tensors, _ = random_gptq(rng, np.arange(32) // 32, 8)

    def calls(layers):
        names = [f"m.{i}.up" for i in range(layers)]
        config = GPTQ | {"extra_config": {name: {"bits": 4} for name in names}}
        (folder := tmp_path / str(layers)).mkdir()
        checkpoint = checkpoints.Checkpoint(
            save_folder(folder, dict.fromkeys(names, tensors), config)
        )
        checkpoint.layer("m.0.up")
        events = []
        sys.setprofile(lambda *event: events.append(event[1]))
        try:
            checkpoint.layer("m.1.up")
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(1000) < 2 * calls(2)
