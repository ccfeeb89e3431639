"""Each setting and tensor of a safetensors checkpoint is used, harmless, or refused by name."""

import json

import numpy as np
import pytest
from checkpoint_harness import (
    AWQ,
    GPTQ,
    check_on_device,
    pack,
    packed_config,
    packed_layer,
    random_gptq,
    run,
    save_folder,
)
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint

GROUPS = np.arange(64) // 32
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}


def awq_layer(codes, zeros, scales):
    """The tensors for `codes` [IC, OC], and the weights [OC, IC]."""

    def words(fields):
        return pack(fields.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(fields.shape))

    tensors = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.astype("f2")}
    return tensors, (
        (codes - zeros.repeat(32, 0)) * tensors["scales"].astype(float).repeat(32, 0)
    ).T


def random_awq_layer(rng, features=64, outputs=16):
    shape = (features // 32, outputs)
    codes = rng.integers(0, 16, (features, outputs))
    return awq_layer(codes, rng.integers(0, 16, shape), rng.uniform(0.01, 0.1, shape))


def assert_layers(folder, layers, config, overrides=None):
    """`layers` maps names to (tensors, weights)."""
    save_folder(folder, {name: tensors for name, (tensors, _) in layers.items()}, config)
    checkpoint = Checkpoint(folder, overrides)
    for name, (_, weights) in layers.items():
        assert_array_equal(checkpoint.layer(name).dequantize(), weights)


def test_act_scales_divide_the_next_layers_input(stream, tmp_path):
    down, _ = awq_layer(np.full((32, 8), 9), np.full((1, 8), 8), np.ones((1, 8)))
    save_folder(tmp_path, {"mlp.down": down, "mlp.act": {"scales": np.full(32, 4, "f2")}}, AWQ)
    layer = Checkpoint(tmp_path).layer("mlp.down")
    assert layer.group_size == 32
    assert_array_equal(run(stream, layer, np.full((1, 32), 10)), np.full((1, 8), 80))
    unfolded = Checkpoint(tmp_path, {"fold_act_scales": False}).layer("mlp.down")
    assert_array_equal(unfolded.dequantize(), np.ones((8, 32)))


@pytest.mark.parametrize(
    ("up", "act", "down", "width"),
    [
        ("c_fc", "act", "c_proj", 64),
        ("dense_h_to_4h", "gelu_impl", "dense_4h_to_h", 64),
        ("fc_in", "act", "fc_out", 64),
        ("first", "act", "second", 32),
    ],
)
def test_act_scales_reach_only_the_layer_after_them(stream, tmp_path, rng, up, act, down, width):
    first, second = random_awq_layer(rng, width, 64), random_awq_layer(rng, 64, width)
    divisors = 2.0 ** rng.integers(-3, 4, 64)
    layers = {f"0.mlp.{up}": first[0], f"0.mlp.{down}": second[0], f"1.mlp.{down}": second[0]}
    layers[f"0.mlp.{act}"] = {"scales": divisors.astype("f2")}
    checkpoint = Checkpoint(save_folder(tmp_path, layers, AWQ))
    assert_array_equal(checkpoint.layer(f"0.mlp.{up}").dequantize(), first[1])
    assert_array_equal(checkpoint.layer(f"1.mlp.{down}").dequantize(), second[1])
    check_on_device(stream, checkpoint.layer(f"0.mlp.{down}"), second[1] / divisors)


@pytest.mark.parametrize(
    ("layer", "module", "scales", "message"),
    [
        ("a", "act", np.full(32, 2.0), "'mlp.act.scales' may scale this layer's inputs"),
        ("down", "smooth", np.full(32, 2.0), "'mlp.smooth.scales' may scale"),
        ("down", "act", np.full(31, 2.0), r"mlp.act.scales has shape \[31\]"),
        ("down", "act", np.zeros(32), r"1 / mlp.act.scales\[0\] is inf"),
    ],
)
def test_doubtful_act_scales_are_refused(tmp_path, rng, layer, module, scales, message):
    layers = {f"mlp.{layer}": random_awq_layer(rng, 32, 32)[0], f"mlp.{module}": {"scales": scales}}
    with pytest.raises(dnn.Error, match=message):
        Checkpoint(save_folder(tmp_path, layers, AWQ)).layer(f"mlp.{layer}")


@pytest.mark.parametrize("given", ["format", "checkpoint_format", "version"])
@pytest.mark.parametrize(
    "stored",
    [
        {"checkpoint_format": "gptq"},
        {"format": "gptq", "checkpoint_format": "gptq"},
        {"format": "gptq_v2", "checkpoint_format": "gptq"},
    ],
)
def test_the_argument_wins_however_it_is_spelled(tmp_path, rng, stored, given):
    layers = {"up": random_gptq(rng, GROUPS, version="gptq_v2")}
    assert_layers(tmp_path, layers, GPTQ | stored, {given: "gptq_v2"})


def test_awq_has_two_spellings_too(tmp_path, rng):
    stored = {"quant_method": "awq", "bits": 8, "group_size": 64, "version": "gemv"}
    given = {"w_bit": 4, "q_group_size": 32, "format": "gemm"}
    assert_layers(tmp_path, {"up": random_awq_layer(rng)}, stored, given)


def test_files_that_disagree_give_a_warning(tmp_path, rng):
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq"}')
    layers = {"up": random_gptq(rng, GROUPS, version="gptq_v2")}
    with pytest.warns(UserWarning, match="'gptq_v2' is used, not 'gptq'"):
        assert_layers(tmp_path, layers, GPTQ | {"format": "gptq_v2"})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"checkpoint_fromat": "gptq_v2"}, "nearest names are 'checkpoint_format'"),
        ({"checkpoint_version": 2}, "no setting in quantization_config 'checkpoint_version'"),
        ({3: 4}, "no setting in quantization_config 3"),
        ({"fold_act_scales": "no"}, "must be True or False"),
        (np.ones(2), "must map names to values"),
        ("", "must map names to values"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, rng, given, message):
    save_folder(tmp_path, {"up": random_gptq(rng, GROUPS)[0]}, GPTQ)
    with pytest.raises(dnn.InvalidArguments, match=message):
        Checkpoint(tmp_path, given)


@pytest.mark.parametrize("name", [None, 3, ["up"], b"up", np.ones(2)])
def test_a_name_must_be_a_string(tmp_path, rng, name):
    checkpoint = Checkpoint(save_folder(tmp_path, {"up": random_gptq(rng, GROUPS)[0]}, GPTQ))
    for read in (checkpoint.layer, checkpoint.tensor):
        with pytest.raises(dnn.InvalidArguments):
            read(name)


def test_what_transformers_writes_is_accepted(tmp_path, rng):
    transformers = pytest.importorskip("transformers")
    for config, layer in [
        (transformers.GPTQConfig(4, group_size=32, dataset="c4"), random_gptq(rng, GROUPS)),
        (transformers.AwqConfig(4, 32, modules_to_not_convert=["a"]), random_awq_layer(rng)),
        (transformers.AutoRoundConfig(4, 32), random_gptq(rng, GROUPS)),
    ]:
        assert_layers(tmp_path, {"up": layer}, json.loads(json.dumps(config.to_dict())))


@pytest.mark.parametrize(
    "extra",
    [
        {"damp_percent": 0.01, "true_sequential": True, "model_file_base_name": "model"},
        {"method": "gptq", "pack_dtype": "int32", "meta": {"quantizer": ["gptqmodel:7.7.0"]}},
        {"autoround_version": "0.4", "iters": 200, "scale_dtype": "torch.float16", "lr": 0.005},
        {"version": "1.2", "exporter_version": 3, "calibration_samples": 128},
        {"rotation": None, "adapter": {}, "is_marlin_format": False, "a_new_switch": False},
    ],
)
def test_bookkeeping_is_accepted(tmp_path, rng, extra):
    assert_layers(tmp_path, {"up": random_gptq(rng, GROUPS)}, GPTQ | extra)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation='hadamard'"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter="),
        (GPTQ | {"checkpoint_fromat": "gptq_v2"}, "checkpoint_fromat="),
        (GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq"}, "contradicts"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        (GPTQ | {"dynamic": {"+:up": {"rotation": "random"}}}, r"in dynamic\['\+:up'\]"),
        (GPTQ | {"dynamic": {"-:up": {}}}, "leaves it in floats"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "patterns of dynamic"),
        (AWQ | {"backend": "llm-awq"}, "backend='llm-awq'"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type='mx_fp'"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format='auto_round:mlx'"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config="),
        (packed_config() | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config"),
        (packed_config(dynamic=True), "dynamic=True in the weights"),
        (packed_config(block_structure=[8, 8]), "block_structure="),
        (packed_config(actorder="dynamic"), "no tensor 'up.weight_g_idx'"),
    ],
)
def test_a_setting_that_changes_the_layer_is_refused(tmp_path, rng, config, message):
    tensors = packed_layer(4) if "config_groups" in config else random_gptq(rng, GROUPS)[0]
    with pytest.raises(dnn.Error, match=message):
        Checkpoint(save_folder(tmp_path, {"up": tensors}, config)).layer("up")


def test_an_unknown_setting_can_be_switched_off(tmp_path, rng):
    assert_layers(tmp_path, {"up": random_gptq(rng, GROUPS)}, GPTQ | {"own": 1}, {"own": None})


@pytest.mark.parametrize("part", ["lora_A.weight", "had_K", "weight_global_scale", "weight"])
def test_a_tensor_that_changes_the_layer_is_refused(tmp_path, rng, part):
    for tensors, config in [
        (random_gptq(rng, GROUPS)[0], GPTQ),
        (random_awq_layer(rng)[0], AWQ),
        (packed_layer(4), packed_config()),
    ]:
        layers = {"up": tensors | {part: np.ones(1)}, "down": tensors | {"input_scale": np.ones(1)}}
        checkpoint = Checkpoint(save_folder(tmp_path, layers, config))
        assert checkpoint.layer("down").shape[1] == 64
        with pytest.raises(dnn.Unimplemented, match=f"tensor 'up.{part}'"):
            checkpoint.layer("up")


def test_a_shard_is_not_mistaken_for_the_model(tmp_path, rng):
    first, second = (tmp_path / f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
    tensors = {f"up.{part}": array for part, array in random_gptq(rng, GROUPS)[0].items()}
    save_file(tensors, first)
    with pytest.raises(dnn.InvalidArguments, match=f"{second.name} is missing"):
        Checkpoint(tmp_path)
    index = {"weight_map": dict.fromkeys(tensors, first.name) | {"up.bias": second.name}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(dnn.InvalidArguments, match=f"'up.bias' in {second.name}"):
        Checkpoint(first, GPTQ).layer("up")


def test_dynamic_gives_each_layer_its_first_match(tmp_path, rng):
    dynamic = {
        r"-:.*\.3\.": {},
        r"+:m\.1\.down": {"bits": 2, "group_size": 16, "mse": 2.4},
        r"+:.*\.1\..*": {"bits": 8},
        r"m\.2": {"group_size": -1},
        "+:up": {"bits": 8},  # A pattern matches from the start of a name.
    }
    layers = {
        "m.0.up": random_gptq(rng, GROUPS),
        "m.1.up": random_gptq(rng, GROUPS, bits=8),
        "m.1.down": random_gptq(rng, np.arange(64) // 16, bits=2),
        "m.2.up": random_gptq(rng, GROUPS * 0),
    }
    for tensors, _ in layers.values():
        del tensors["g_idx"]
    assert_layers(tmp_path, layers, GPTQ | {"dynamic": dynamic})

    # transformers sorts the keys of config.json, and the side file keeps their order.
    (tmp_path / "quantize_config.json").write_text(json.dumps({"dynamic": dynamic}))
    assert_layers(tmp_path, layers, GPTQ | {"dynamic": dict(sorted(dynamic.items()))})


@pytest.mark.parametrize(
    ("packing", "version"),
    [
        ({}, "gptq"),
        ({"packing_format": "auto_round:auto_gptq"}, "gptq"),
        ({"packing_format": "auto_round:gptqmodel"}, "gptq_v2"),
        ({"packing_format": "auto_round", "backend": "auto"}, "gptq_v2"),
        ({"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}, "gptq"),
    ],
)
def test_auto_round_in_gptqs_packing(tmp_path, rng, packing, version):
    extra = {
        r".*\.down.*": {"bits": 2},
        "1.down": {"bits": 8, "group_size": 64, "act_bits": 16, "super_bits": None},
        "head": {"bits": 16, "data_type": "float"},
    }
    layers = {
        "0.up": random_gptq(rng, GROUPS, version=version),
        "0.down": random_gptq(rng, GROUPS, bits=2, version=version),
        "1.down": random_gptq(rng, GROUPS * 0, bits=8, version=version),
        "11.down": random_gptq(rng, GROUPS, bits=2, version=version),
    }
    for tensors, _ in layers.values():
        del tensors["g_idx"]
    assert_layers(tmp_path, layers, AUTO_ROUND | packing | {"extra_config": extra})


def test_auto_round_in_awqs_packing(tmp_path, rng):
    config = AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "group_size": 128}
    config["extra_config"] = {"up": {"group_size": 32}}
    assert_layers(tmp_path, {"up": random_awq_layer(rng)}, config)
