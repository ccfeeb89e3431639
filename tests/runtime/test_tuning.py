"""The tuner, and the file that it keeps."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest
from harness import check_matmul
from runtime_harness import matmul_desc

import dnnpy as dnn
from dnnpy.__main__ import main
from dnnpy.primitives import tuner

TILED = "generic:gemm:tiled"
VERSION_1 = Path(__file__).parents[1] / "data" / "tuning-v1.json"
STORED = "the tuning file gives it Tile(m=64, n=64, depth=16, item_m=4)"


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNPY_TUNING_DIR", str(tmp_path))
    return dnn.Engine()


@pytest.fixture
def two_tiles(monkeypatch, engine):
    """Each tile is a program to compile."""
    kernel = type(describe(engine)._state.lowerings[0].selection.ranked[0])
    candidates = kernel.candidates
    monkeypatch.setattr(kernel, "candidates", lambda *args: sorted(candidates(*args))[:2])


def describe(engine, m=20, **options):
    return matmul_desc(engine, m, 24, 16, impl=TILED, **options)


def stored_tiles(engine):
    return json.loads(engine.tuning_file.read_text())["tiles"]


@pytest.mark.parametrize(("times", "winner"), [([1, 0.5], 1), ([1, 0.99], 0), ([1, 2], 0)])
def test_a_clear_winner_is_kept_and_used(engine, two_tiles, monkeypatch, rng, times, winner):
    offered = []

    def clock(descriptor, stream, rows, trials):
        offered.extend(trial.entries[trial.key] for trial in trials)
        return times

    monkeypatch.setattr(tuner, "_time_trials", clock)
    assert "tuning file" not in describe(engine).explain()
    [result] = dnn.tune(describe(engine))
    assert (result.time, result.built_in_time) == (times[winner], 1)
    assert stored_tiles(engine) == {result.problem: list(offered[winner])}
    for user in (engine, dnn.Engine()):
        assert f"the tuning file gives it {offered[winner]}" in describe(user).explain()
    check_matmul(describe(engine), dnn.Stream(engine), rng)


def test_a_kernel_that_beats_the_built_in_one_takes_its_place(engine, two_tiles, monkeypatch, rng):
    def clock(descriptor, stream, rows, trials):
        steered = [tuner._with_entries(descriptor, trial.entries).impl for trial in trials]
        assert steered == [trial.key.split()[0] for trial in trials]
        return [1 if impl == fastest else 1.2 for impl in steered]

    def generic(user, m=20):
        return matmul_desc(user, m, 24, 16, impl="generic")

    monkeypatch.setattr(tuner, "_time_trials", clock)
    for fastest in ("generic:gemm:gemv", TILED):
        [result] = dnn.tune(generic(engine))
        assert result.problem.startswith(fastest)
        assert generic(dnn.Engine()).impl == fastest
        is_explained = f"the tuning file says that {fastest} is faster" in generic(engine).explain()
        assert is_explained == (fastest != TILED)
        assert generic(engine, m=21).impl == TILED
        check_matmul(generic(engine), dnn.Stream(engine), rng)


def test_a_runtime_m_is_tuned_for_every_range(engine, two_tiles):
    results = dnn.tune(describe(engine, dnn.RUNTIME))
    assert len(results) == len(stored_tiles(engine)) == 16
    assert all(0 < result.time <= result.built_in_time for result in results)


@pytest.mark.parametrize(
    ("dims", "strides", "ranges"),
    [
        ((dnn.RUNTIME, 24), (40, 1), 16),
        ((dnn.RUNTIME, 24), (dnn.RUNTIME, 2), 16),
        ((dnn.RUNTIME, 24), (1, 20), 5),  # M is at most 20.
        ((2, dnn.RUNTIME, 24), (dnn.RUNTIME, 40, 1), 16),
    ],
)
def test_a_runtime_m_is_tuned_with_its_strides(engine, monkeypatch, dims, strides, ranges):
    def clock(descriptor, stream, extent, trials):
        args = next(tuner._arguments(descriptor, stream, extent))
        descriptor.create().bind(**args)
        timed = args["src"].desc
        for given, dim, stride in zip(strides, timed.dims, timed.strides, strict=True):
            assert dim == 1 or given in (stride, dnn.RUNTIME)
        return [1] * len(trials)

    monkeypatch.setattr(tuner, "_time_trials", clock)
    src = dnn.MemoryDesc(dims, "f32", strides=strides)
    weights, dst = (dnn.MemoryDesc(d, "f32") for d in ((*dims[:-2], 24, 16), (*dims[:-1], 16)))
    assert len(dnn.tune(dnn.MatmulDesc(engine, src, weights, dst, impl=TILED))) == ranges


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077], ids=oct)
def test_the_file_follows_the_umask(engine, two_tiles, request, umask):
    request.addfinalizer(functools.partial(os.umask, os.umask(umask)))
    dnn.tune(describe(engine))
    assert engine.tuning_file.stat().st_mode & 0o777 == 0o666 & ~umask
    assert list(engine.tuning_file.parent.iterdir()) == [engine.tuning_file]


def test_a_tilde_in_a_path_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"DNNPY_TUNING_DIR": "~/tiles", "DNNPY_CACHE_DIR": "~/x", "DNNPY_DISK_CACHE": "1"}
    for name, value in {"HOME": str(tmp_path), **settings}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "batch").write_text("--impl=ref 2x3:3x4")
    assert main(["bench", "--batch=~/batch"]) == 0
    assert dnn.Engine().tuning_file.parent == tmp_path / "tiles"
    assert (tmp_path / "x").is_dir() and not (tmp_path / "~").exists()


def test_a_user_scratchpad_is_sized_for_each_tile(engine, two_tiles):
    attr = dnn.Attr(scratchpad="user")
    assert len(dnn.tune(matmul_desc(engine, 20, 1024, 16, impl=TILED, attr=attr))) == 1


def test_the_command_adds_to_the_file(engine, two_tiles, capsys):
    shutil.copy(VERSION_1, engine.tuning_file)
    before = stored_tiles(engine)
    words = ["--matmul", f"--impl={TILED}", "30x24:24x16", "30x24:24x16", "--reorder", "4x4"]
    assert main(["tune", *words]) == 0
    output = capsys.readouterr().out
    assert f"tuned:1 file:{engine.tuning_file}" in output
    assert "skipped (only matmul and ip have tiles)" in output
    assert stored_tiles(engine).items() > before.items()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
)
def test_version_1_opens_however_it_was_saved(engine, saved):
    engine.tuning_file.write_bytes(saved(VERSION_1.read_text()))
    assert STORED in describe(dnn.Engine()).explain()


def test_a_tile_that_the_kernel_lacks_is_ignored(engine, rng):
    engine.tuning_file.write_text(VERSION_1.read_text().replace("64", "7"))
    pd = describe(dnn.Engine())
    assert "tuning file" not in pd.explain()
    check_matmul(pd, dnn.Stream(pd.engine), rng)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 2, "tiles": {}}', "format 2"),
        ('{"format": 1, "tiles": {"a": [1,', "line 1"),
        ('{"format": 1, "tiles": {"a": "12"}}', "'a' is '12'"),
        ('{"format": 1}', '"tiles"'),
        ("[]", '"format"'),
    ],
)
def test_an_unusable_file_is_reported_and_never_overwritten(engine, caplog, text, cause):
    engine.tuning_file.write_text(text)
    pd = describe(dnn.Engine())
    assert cause in caplog.text
    with pytest.raises(dnn.InvalidArguments, match=cause):
        dnn.tune(pd)
    assert engine.tuning_file.read_text() == text


def test_what_cannot_be_tuned(engine):
    desc = dnn.MemoryDesc((4, 4), "f32")
    with pytest.raises(dnn.InvalidArguments, match="holds no gemm"):
        dnn.tune(dnn.ReorderDesc(engine, desc, desc))
    with pytest.raises(dnn.InvalidArguments, match="no extent but M"):
        dnn.tune(matmul_desc(engine, k=dnn.RUNTIME))
    assert dnn.tune(matmul_desc(engine, impl="ref")) == []
    assert not engine.tuning_file.exists()
