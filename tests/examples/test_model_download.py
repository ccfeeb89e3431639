"""The examples' download, from a local server that has a model's files but does not list them."""

import hashlib
import http.server
import json
import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from dnnpy.checkpoints import Checkpoint

constants = pytest.importorskip("huggingface_hub.constants")

EXAMPLES = Path(__file__).parents[2] / "examples"
model_folder = runpy.run_path(str(EXAMPLES / "llama.py"))["model_folder"]

TEXTS = {"config.json": b"{}", "tokenizer.json": b"[]", "generation_config.json": b"{ }"}
WHOLE = {"model.safetensors": save({"a": np.ones(1), "b": np.ones(2)})}
SHARDED = {
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": "first.safetensors", "b": "second.safetensors"}}
    ).encode(),
    "first.safetensors": save({"a": np.ones(1)}),
    "second.safetensors": save({"b": np.ones(2)}),
}


class Mirror(http.server.BaseHTTPRequestHandler):
    """`server.files` maps a name to its bytes, or to the status to fail with."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        found = self.server.files.get(self.path.partition("/resolve/main/")[2], 404)
        status, content = (found, b"") if isinstance(found, int) else (200, found)
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        if status == 200:
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        elif status == 404 and self.server.names_errors:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(params=[False, True], ids=["mirror", "hub"])
def server(request, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.requests, server.names_errors = {}, [], request.param
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("weights", [WHOLE, SHARDED], ids=["whole", "sharded"])
def test_files_are_fetched_by_name_and_only_once(server, weights):
    server.files = TEXTS | weights
    folder = model_folder("some/model")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == server.files
    assert Checkpoint(folder).names == ("a", "b")
    server.requests.clear()
    assert (model_folder("some/model"), server.requests) == (folder, [])


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("config.json", 404),
        ("tokenizer.json", 404),
        ("second.safetensors", 404),
        ("generation_config.json", 400),
    ],
)
def test_a_failed_file_is_named_and_fetched_the_next_time(server, name, status):
    server.files = TEXTS | SHARDED | {name: status}
    with pytest.raises(ValueError, match=f"(?s)download {name} of .*--model also takes a folder"):
        model_folder("some/model")
    server.files = TEXTS | SHARDED
    assert (model_folder("some/model") / name).read_bytes() == server.files[name]


def test_a_model_without_safetensors_is_named(server):
    server.files = TEXTS
    with pytest.raises(ValueError, match=r"(?s)download model\.safetensors .*index\.json either"):
        model_folder("some/model")


def test_the_layer_example_needs_no_network_the_second_time(server, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["int4_layer.py"])
    with pytest.raises(SystemExit, match=r"(?s)cannot download model\.safetensors .* folder"):
        runpy.run_path(str(EXAMPLES / "int4_layer.py"), run_name="__main__")
    server.files = {"model.safetensors": save({"up.weight": np.ones((48, 200), np.float32)})}
    for _ in range(2):
        server.requests.clear()
        runpy.run_path(str(EXAMPLES / "int4_layer.py"), run_name="__main__")
        assert "up.weight" in capsys.readouterr().out
    assert server.requests == []
