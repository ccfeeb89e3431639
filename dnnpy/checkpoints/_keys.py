"""The keys that quantizers write. Each is used or known to be harmless; any other is refused."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from .. import Unimplemented


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMON = _words("quant_method fold_act_scales")

_GPTQ_FAMILY_USED = _words("""
    bits group_size sym desc_act static_groups checkpoint_format format version is_marlin_format
    pack_dtype dynamic backend packing_format data_type extra_config
""")
_CALIBRATION = _words("""
    act_group_aware amp batch_size cache_block_outputs damp_auto_increment damp_percent dataset
    disable_opt_rtn duo_scaling apply_clip enable_alg_ext enable_full_range enable_minmax_tuning
    enable_norm_bias_tuning enable_quanted_input use_quant_input enable_torch_compile fallback
    failsafe foem gptaq gptaq_alpha gradient_accumulate_steps hessian hyb_act iters lr minmax_lr
    mock_quantization model_free model_seqlen moe mse n_samples nblocks nsamples pad_token_id
    preprocessors scale_search_chunked_activations seqlen smooth smoother tokenizer train_bs
    true_sequential v2 v2_alpha weight_only dynamic_max_gap lr_scheduler not_use_best_mse sampler
""")
_HOST_AND_KERNELS = _words("""
    auto_forward_data_parallel autoround_version dense_vram_strategy dense_vram_strategy_devices
    device disable_exllama disable_exllamav2 do_fuse exllama_config fuse_max_seq_len gc_mode
    low_cpu_mem_usage low_gpu_mem_usage max_input_length meta model_file_base_name
    model_name_or_path modules_to_fuse moe_vram_strategy moe_vram_strategy_devices offload_to_disk
    offload_to_disk_path pack_impl parallel_packing provider runtime_format telemetry use_cuda_fp16
    use_exllama use_exllama_v2 v2_memory_device vram_strategy wait_for_submodule_finalizers
    device_map use_triton
""")
_SHOWN_BY_THE_TENSORS = _words("""
    block_name_to_quantize fp_layers ignore_layers inside_layer_modules lm_head
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_not_convert
    outside_layer_modules quant_block_list quant_lm_head scale_dtype supported_types
    to_quant_block_names zero_point
""")
_ACTIVATIONS = _words("""
    act_bits act_data_type act_dynamic act_group_size act_sym activation static_attention_dtype
    static_attention_granularity static_kv_dtype static_kv_granularity
""")
"""Harmless, as activations stay in floating point."""

GPTQ_FAMILY = _COMMON.union(
    _GPTQ_FAMILY_USED, _CALIBRATION, _HOST_AND_KERNELS, _SHOWN_BY_THE_TENSORS, _ACTIVATIONS
)
"""AutoGPTQ, GPTQModel, AutoAWQ, auto-round and transformers write each other's keys."""

COMPRESSED_TENSORS = _COMMON | _words("""
    config_groups format sparsity_config transform_config
    global_compression_ratio ignore kv_cache_scheme moe_sparsity_config quantization_status version
""")
CONFIG_GROUP = _words("format targets weights input_activations output_activations")
WEIGHTS = _words("""
    actorder group_size num_bits strategy symmetric type
    observer observer_kwargs scale_dtype zp_dtype
""")

FP8 = _COMMON | _words("""
    weight_block_size
    activation_scheme dequantize expert_dtype fmt ignored_layers kv_cache_scheme modules_to_convert
    modules_to_not_convert scale_fmt
""")
MXFP4 = _COMMON | _words("dequantize modules_to_not_convert")
BITSANDBYTES = _COMMON | _words("""
    bnb_4bit_quant_type load_in_4bit
    bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_use_double_quant
    llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules
    llm_int8_threshold
""")
"""In each, the keys after the first line are harmless, or say what the tensors show."""

_BOOKKEEPING = re.compile(
    r"^_|(^|_)(author|calib\w*|comments?|commit|created|damp|datasets?|date|description|license"
    r"|meta|metadata|notes?|producer|quantized_by|quantizer|remarks?|samples|seed|timestamp"
    r"|ur[il]|versions?)(_|$)"
)


def refuse_unknown(settings: Mapping[str, Any], known: Collection[str], where: str = "") -> None:
    """A key that is switched off, or whose name shows it to be bookkeeping, is harmless."""
    for key, value in settings.items():
        is_off = value is None or value is False or (isinstance(value, dict | list) and not value)
        if not (key in known or is_off or _BOOKKEEPING.search(str(key))):
            raise Unimplemented(
                f"{key}={value!r}{where} is not supported. If the weights do not depend on it, "
                "remove it, or override it with None in Checkpoint's quantization_config"
            )
