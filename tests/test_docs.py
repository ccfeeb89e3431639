"""The manual's samples run, and its links lead somewhere."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest

import dnnpy as dnn
from dnnpy.primitives.base import descriptor

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^( *)```([\w ]*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def has_cuda():
    return any(device.platform.name == "NVIDIA CUDA" for device in dnn.devices())


def samples(page):
    """Each is compiled at its place in the page, so that a traceback shows the line."""
    text = page.read_text(encoding="utf-8")
    for block in FENCED.finditer(text):
        if block[2] in ("python", "py") or (block[2] == "python cuda" and has_cuda()):
            code = re.sub(f"(?m)^{block[1]}", "", block[3])
            yield compile("\n" * text.count("\n", 0, block.start(3)) + code, str(page), "exec")


def run_samples(page):
    """The samples of one page share their names, as they would in a reader's interpreter."""
    names = {"__name__": "__main__"}
    for sample in samples(page):
        exec(sample, names)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [p for p in PAGES if any(samples(p))], ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DNNPY_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(descriptor, "_cache_capacity", None)
    request.addfinalizer(lambda: dnn.set_verbose("none"))
    with mock.patch.dict(os.environ):
        run_samples(page)


def test_a_broken_sample_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```sh\nls\n```\n- item\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_samples(page)
    assert caught.traceback[-1].lineno + 1 == 9


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"
