"""The int4 example, on a file of the user's."""

import re
import runpy
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "int4_layer.py")


@pytest.fixture
def run(tmp_path, rng, monkeypatch, capsys):
    weights = (rng.standard_normal((48, 200)) / 10).astype(ml_dtypes.bfloat16)
    save_file({"a.norm": np.ones(3, np.float32), "b.weight": weights}, tmp_path / "m.safetensors")

    def run(*options):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, str(tmp_path / "m.safetensors"), *options])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_it_reports_the_kernel_and_both_errors(run):
    output = run("--rows", "3")
    assert "b.weight" in output
    assert re.search(r"kernel +\w+:gemm:\w+", output)
    kernel_error, rounding_error = map(float, re.findall(r"(\S+) against numpy", output))
    assert kernel_error < 2e-3 < rounding_error < 0.2


def test_a_wrong_tensor_is_a_message(run):
    with pytest.raises(SystemExit, match=r"no tensor 'b'; the nearest names are 'b\.weight'"):
        run("--tensor", "b")
    with pytest.raises(SystemExit, match=r"shape \[3\], but needs \[OC, IC\]"):
        run("--tensor", "a.norm")
