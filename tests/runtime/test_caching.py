"""The primitive cache, the programs on disk, and cache blobs."""

import contextlib
import hashlib
import struct

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runtime_harness import (
    DATA,
    filled,
    matmul_desc,
    output_of,
    product_of_ones,
    run_python,
    start_python,
)

import dnnpy as dnn
from dnnpy import MemoryDesc
from dnnpy.primitives.base import cache_blob, descriptor

INT4_LAYER = """
attr = dnn.Attr(scales={"weights": dnn.Quant(0b11, (128, 1), "f16")})
rows = dnn.MemoryDesc((dnn.RUNTIME, 256), "f16")
pd = dnn.MatmulDesc(engine, rows, dnn.MemoryDesc((256, 256), "u4", "any"), rows, attr=attr)
"""


@pytest.fixture
def capacity(monkeypatch):
    monkeypatch.setattr(descriptor, "_cache_capacity", None)
    return dnn.set_primitive_cache_capacity


@pytest.fixture
def no_disk(monkeypatch):
    monkeypatch.setenv("DNNPY_DISK_CACHE", "0")


@pytest.fixture
def disk(monkeypatch, tmp_path):
    monkeypatch.delenv("DNNPY_DISK_CACHE", raising=False)
    monkeypatch.setenv("DNNPY_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture(scope="module")
def blob(engine):
    return matmul_desc(engine, impl="ref").create().cache_blob()


def counts(engine):
    """Programs compiled from source, and programs restored from a binary."""
    return engine.programs_compiled, engine.programs_built - engine.programs_compiled


def run_on_new_engine(blob=None):
    pd = matmul_desc(dnn.Engine(), impl="ref")
    assert product_of_ones(pd, pd.create(blob)) == {5}
    return counts(pd.engine)


def sealed(body):
    return body + hashlib.sha256(body).digest()


def test_the_least_recently_used_primitive_goes_first(capacity):
    engine = dnn.Engine()
    capacity(2)

    def create(m):
        return matmul_desc(engine, m, impl="ref").create()

    first, second = create(4), create(5)
    assert create(4) is first
    create(6)
    assert create(4) is first
    assert create(5) is not second
    assert engine.programs_built == 1
    capacity(0)
    assert create(4) is not create(4)
    assert product_of_ones(second.descriptor, second) == {5}


def test_the_capacity_comes_from_the_environment_until_it_is_set(capacity, monkeypatch):
    monkeypatch.setenv("DNNPY_PRIMITIVE_CACHE_CAPACITY", "7")
    assert dnn.get_primitive_cache_capacity() == 7
    monkeypatch.setenv("DNNPY_PRIMITIVE_CACHE_CAPACITY", "many")
    with pytest.raises(dnn.InvalidArguments, match="'many' must be a count"):
        dnn.get_primitive_cache_capacity()
    with pytest.raises(dnn.InvalidArguments, match="capacity=-1"):
        capacity(-1)
    capacity(3)
    assert dnn.get_primitive_cache_capacity() == 3


def test_a_descriptor_compiles_nothing():
    pd = matmul_desc(dnn.Engine())
    pd.explain(), pd.impls, pd.nested.args, pd.cache_blob_id
    assert pd.engine.programs_built == 0


def test_programs_come_back_from_disk_and_a_damaged_one_is_replaced(disk):
    assert run_on_new_engine() == (1, 0)
    assert run_on_new_engine() == (0, 1)
    (entry,) = (path for path in disk.rglob("*") if path.is_file())
    whole = entry.read_bytes()
    for damaged in (whole[: len(whole) // 2], b"", whole[:99] + b"?!" + whole[101:]):
        entry.write_bytes(damaged)
        assert run_on_new_engine() == (1, 0)
    assert run_on_new_engine() == (0, 1)


def test_the_disk_cache_can_be_turned_off(disk, no_disk):
    assert run_on_new_engine() == (1, 0)
    assert list(disk.iterdir()) == []


def test_many_processes_on_cold_damaged_and_unwritable_caches(disk):
    """pyopencl's cache lies in the same folder, and suffers with ours."""

    def results(count, folder):
        code = "print(product_of_ones(matmul_desc(dnn.Engine(), impl='ref')))"
        folders = {"DNNPY_CACHE_DIR": folder, "XDG_CACHE_HOME": folder}
        # PoCL's own cache must stay usable: it cannot compile without one.
        folders["POCL_CACHE_DIR"] = disk / "pocl"
        return [output_of(p) for p in [start_python(code, **folders) for _ in range(count)]]

    folder = disk / "cache"
    assert results(8, folder) == ["{5.0}"] * 8
    assert len(list(folder.glob("programs-v1/*"))) == 1
    for path in folder.rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:100])
    assert results(2, folder) == ["{5.0}"] * 2
    (disk / "a file").touch()  # Not even root can write below it.
    assert results(2, disk / "a file") == ["{5.0}"] * 2


def test_every_batch_runs_on_the_programs_of_create_and_a_blob_carries_them(tmp_path, rng):
    names = {"dnn": dnn, "engine": (engine := dnn.Engine())}
    exec(INT4_LAYER, names)
    pd, stream = names["pd"], dnn.Stream(engine)
    primitive, built = pd.create(), engine.programs_built
    assert 0 < built <= 11
    src, weights = rng.integers(-1, 2, (300, 256)), rng.integers(0, 8, (256, 256))
    packed = {
        "weights": dnn.Memory.from_numpy(engine, weights, pd.args["weights"]),
        "weights_scales": filled(engine, pd.args["weights_scales"], 0.5),
    }
    whole = MemoryDesc(src.shape, "f16")
    inputs, outputs = dnn.Memory.from_numpy(engine, src, whole), filled(engine, whole, np.nan)
    expected = src @ weights / 2
    for m in range(1, 301):
        rows = [memory.submemory((m, 256), (0, 0)) for memory in (inputs, outputs)]
        primitive.execute(stream, src=rows[0], dst=rows[1], **packed)
        np.testing.assert_array_equal(rows[1].numpy(), expected[:m])
    assert engine.programs_built == built

    (tmp_path / "blob").write_bytes(primitive.cache_blob())
    code = f"""engine = dnn.Engine(){INT4_LAYER}
primitive = pd.create(Path(os.environ["BLOB"]).read_bytes())
for m in (1, 7, 300):
    args = {{n: filled(engine, d, 1) for n, d in pd.args.items() if n.startswith("weights")}}
    args |= {{n: filled(engine, dnn.MemoryDesc((m, 256), "f16"), 1) for n in ("src", "dst")}}
    primitive.execute(dnn.Stream(engine), **args)
    assert (args["dst"].numpy() == 256).all()
print(engine.programs_compiled, engine.programs_built, pd.cache_blob_id)"""
    output = run_python(code, BLOB=tmp_path / "blob", DNNPY_DISK_CACHE=0)
    assert output == f"0 {built} {pd.cache_blob_id}"


def test_blob_ids_tell_problems_apart(engine):
    relu = dnn.Attr(post_ops=[dnn.post_ops.Eltwise("relu", 0.5)])
    nearly = dnn.Attr(post_ops=[dnn.post_ops.Eltwise("relu", 0.5000001)])
    options = [{}, {"k": 6}, {"dst": "f16"}, {"attr": relu}, {"attr": nearly}]
    assert len({matmul_desc(engine, **each).cache_blob_id for each in options}) == len(options)


def test_a_blob_of_this_device_is_used_in_silence(blob, no_disk, caplog):
    assert run_on_new_engine(blob) == (0, 1)
    assert not caplog.records


@pytest.mark.parametrize("field", ["name", "driver"])
def test_a_blob_of_another_device_or_driver_is_rebuilt_with_a_warning(field, no_disk, caplog):
    engine = dnn.Engine()
    engine._backend.facts = attrs.evolve(engine._backend.facts, **{field: "elsewhere"})
    assert run_on_new_engine(matmul_desc(engine, impl="ref").create().cache_blob()) == (1, 0)
    assert "elsewhere" in caplog.text and "built from source" in caplog.text


def test_a_blob_of_another_release_is_rebuilt_with_a_warning(blob, no_disk, caplog, monkeypatch):
    monkeypatch.setattr(cache_blob, "__version__", "99.0")
    assert run_on_new_engine(blob) == (1, 0)
    assert f"from dnnpy {dnn.__version__}" in caplog.text
    assert run_on_new_engine(sealed(b"dnnpyblb" + struct.pack("<II", 2, 0))) == (1, 0)
    assert "format 2" in caplog.text


def test_a_blob_of_format_1_still_opens(no_disk, caplog):
    """Oclgrind made it, so on any real device it is foreign. Never regenerate it."""
    assert run_on_new_engine((DATA / "matmul-v1.blob").read_bytes()) == (1, 0)
    assert "on Oclgrind Simulator" in caplog.text


def test_a_damaged_blob_is_a_clear_error(engine, blob):
    pd, middle = matmul_desc(engine, impl="ref"), len(blob) // 2
    for damaged, message in (
        (blob[:middle], "damaged or cut short"),
        (blob + b"\n", "damaged or cut short"),
        (blob[:middle] + bytes([blob[middle] ^ 1]) + blob[middle + 1 :], "damaged or cut short"),
        (sealed(blob[:-33]), "lengths do not add up"),
        (b"", "not a dnnpy cache blob"),
        ("matmul.blob", "must be bytes, not str"),
    ):
        with pytest.raises(dnn.InvalidArguments, match=message):
            pd.create(damaged)


_json = st.recursive(
    st.none() | st.integers(-9, 9) | st.floats() | st.text("ab", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
)
_programs = _json | st.lists(st.lists(_json, min_size=2, max_size=2), max_size=2)
_fields = {"dnnpy": _json | st.just(dnn.__version__), "device": _json, "driver": _json}
_headers = _json | st.fixed_dictionaries({**_fields, "programs": _programs})


@given(
    header=st.binary() | _headers.map(lambda value: cache_blob.json.dumps(value).encode()),
    tail=st.binary(max_size=9),
    miscount=st.sampled_from([0, 0, 0, 1, 2**31]),
    cut=st.none() | st.integers(8, 20),
)
def test_only_our_errors_come_from_a_malformed_blob_with_a_right_checksum(
    engine, header, tail, miscount, cut
):
    body = b"dnnpyblb" + struct.pack("<II", 1, len(header) + miscount) + header + tail
    with contextlib.suppress(dnn.InvalidArguments):
        matmul_desc(engine, impl="ref").create(sealed(body[:cut]))


def test_a_lazy_primitive_builds_only_what_its_calls_need(rng):
    stream = dnn.Stream(engine := dnn.Engine())
    a, b = rng.random((3, 24), np.float32), rng.random((24, 40), np.float32)
    src, weights = (dnn.Memory.from_numpy(engine, array) for array in (a, b))
    dst = dnn.Memory(engine, dnn.MemoryDesc((3, 40), "f32"))
    rows = [dnn.MemoryDesc((dnn.RUNTIME, columns), "f32") for columns in (24, 40)]
    pd = dnn.MatmulDesc(engine, rows[0], weights.desc, rows[1])
    primitive = pd.create_lazily()
    assert (engine.programs_built, primitive.impl) == (0, pd.impl)
    primitive.execute(stream, src=src, weights=weights, dst=dst)
    np.testing.assert_allclose(dst.numpy(), a.astype(np.float64) @ b, rtol=1e-6)
    needed = engine.programs_built
    pd.create()
    assert 0 < needed < engine.programs_built
