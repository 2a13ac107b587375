"""axolotl's keys, sorted into those that are translated, not needed, or refused."""

import re
from typing import Any

from nibbletune.errors import NibbletuneError, log, suggestion


class _Names:
    """Names parted by spaces. A star stands for any run of characters."""

    def __init__(self, names: str) -> None:
        self.whole = {name for name in names.split() if "*" not in name}
        self._pattern = re.compile("|".join(names.replace("*", r"\w*").split()))

    def __contains__(self, name: str) -> bool:
        return bool(self._pattern.fullmatch(name))


RENAMED = {
    "base_model": "model",
    "output_dir": "out",
    "sequence_len": "max_length",
    "lora_r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "lora_target_modules": "targets",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "peft_use_rslora": "rslora",
    "num_epochs": "epochs",
    "learning_rate": "lr",
    "lr_scheduler": "schedule",
    "early_stopping_patience": "patience",
    "load_best_model_at_end": "keep_best",
    "save_total_limit": "keep_checkpoints",
    "auto_resume_from_checkpoints": "resume",
    "hub_model_id": "push_to_hub",
}
_SAME = "max_steps warmup_steps warmup_ratio weight_decay max_grad_norm seed train_on_inputs"
RENAMED |= {key: key for key in f"{_SAME} evals_per_epoch saves_per_epoch image_size".split()}

_TRANSLATED = _Names(
    " ".join(RENAMED)
    + """ adapter load_in_4bit load_in_8bit bnb_config_kwargs float32 lora_target_linear
    lora_model_dir peft peft_use_dora peft_init_lora_weights
    datasets test_datasets val_set_size chat_template chat_template_jinja eot_tokens special_tokens
    tokens tokenizer_use_mistral_common
    curriculum_sampling shuffle_merged_datasets shuffle_before_merging_datasets
    sample_packing micro_batch_size gradient_accumulation_steps optimizer
    eval_steps save_steps eval_strategy evaluation_strategy save_strategy
    fsdp fsdp_config context_parallel_size sequence_parallel_degree tensor_parallel_size use_ray
    ray_num_workers
    use_tensorboard use_mlflow use_wandb wandb_project wandb_mode use_comet comet_online
    use_swanlab swanlab_mode use_trackio rl rl_beta dpo_beta trl"""
)

# These choose how the same loss is computed, up to rounding, or where it is logged.
_KERNELS = """use_kernels use_scattermoe use_sonicmoe use_dsv4_kernels use_glm_dsa_kernels
    experts_implementation expert_backend moe_grouped_backend moe_bnb_fast moe_dequant_chunk_size
    sonicmoe_* autotune_* quack_autotune* fused_attn_kernel lora_*_kernel dsv4_*_kernel liger_*
    unsloth_* cut_cross_entropy use_cut_cross_entropy chunked_cross_entropy* tiled_mlp*
    torch_compile torch_compile_* deepcompile"""
_ATTENTION = """attn_implementation flash_attention xformers_attention sdp_attention flex_attention
    eager_attention sage_attention large_head_attention flash_attn_* flash_optimum sdpa_varlen
    flex_attn_compile_kwargs gemma4_hybrid_attn_impl"""
_PRECISION = """bf16 fp16 bfloat16 float16 tf32 fp8 fp8_enable_fsdp_float8_all_gather fp32_norms
    fp32_norm_classes embeddings_skip_upcast peft_autocast_adapter_dtype quantize_moe_experts"""
_MEMORY = """gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing
    selective_checkpointing activation_offloading layer_offloading low_cpu_mem_usage lora_on_cpu
    gpu_memory_limit max_memory gc_steps gc_collect_steps torch_empty_cache_steps
    auto_find_batch_size qlora_sharded_model_loading experimental_skip_move_to_device"""
_PROCESSES = """local_rank world_size device device_map ddp ddp_* deepspeed fsdp_version
    fsdp_final_state_dict_type dp_shard_size dp_replicate_size expert_parallel_size heads_k_stride
    ring_attn_func ray_run_name resources_per_worker"""
_BATCHING = """pad_to_sequence_len pad_to_multiple_of eval_sample_packing eval_batch_size
    group_by_length batch_flattening multipack_real_batches sample_packing_* dataloader_*
    dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory
    num_dataset_shards_to_save skip_prepare_dataset remove_unused_columns
    vllm precompute_ref_log_probs"""
_LOADING = """model_type type_of_model tokenizer_type tokenizer_use_fast processor_type
    is_*_derived_model freeze_mm_modules lora_fan_in_fan_out resize_token_embeddings_to_32x
    trust_remote_code hf_use_auth_token strict debug"""
_OUTPUT = """save_safetensors save_first_step save_only_model dynamic_checkpoint hub_strategy
    tokenizer_save_jinja_files merge_method gradio_* logging_steps include_tkps
    include_tokens_per_second loss_watchdog_* eval_table_size eval_max_new_tokens
    eval_table_max_new_tokens wandb_* mlflow_* hf_mlflow_log_artifacts comet_* swanlab_*
    trackio_*"""
_ENGINE = _Names(
    " ".join((_KERNELS, _ATTENTION, _PRECISION, _MEMORY, _PROCESSES, _BATCHING, _LOADING, _OUTPUT))
)
_MEASUREMENTS = _Names(
    """do_bench_eval bench_dataset bench_split do_causal_lm_eval eval_causal_lm_metrics lm_eval_*
    generate_samples num_generation_samples generation_* profiler_steps* use_otel_metrics otel_*"""
)
_HARMLESS_PLUGIN = re.compile(
    r"axolotl\.integrations\."
    r"(liger|cut_cross_entropy|kernels|expert_parallel|context_parallel|swanlab|lm_eval)\.[\w.]+"
)
_WHOLE_LANGUAGE_MODEL = re.compile(r"(model\.)?language_model\.*\*?")
_WHOLE_HEAD = re.compile(r"lm_head\.*\*?")

_ONLY: dict[str, tuple[Any, ...]] = {  # what is done here in any case
    "adam_beta1": (0.9,),
    "adam_beta2": (0.999,),
    "adam_epsilon": (1e-8,),
    "excess_length_strategy": ("truncate",),
    "field_messages": ("messages",),
    "roles_to_train": (["assistant"],),
    "train_on_eos": ("turn",),
    "metric_for_best_model": ("eval_loss", "loss"),
    "greater_is_better": (False,),
    "kto_desirable_weight": (1,),
    "kto_undesirable_weight": (1,),
    "dpo_label_smoothing": (0,),
    "hub_revision": ("main",),
}

# Keys that change what is learnt or written, and what to do about each.
_FIXES = {
    "ebft dpo_* kto_* orpo_alpha cpo_alpha rpo_alpha simpo_gamma max_prompt_len": (
        "Remove it to train with the plain loss."
    ),
    "kd_*": "Remove it, and pass the teacher as --teacher.",
    "reward_model process_reward_model center_rewards_coefficient num_labels": (
        "To learn labels or scores, use train --task classify or regress."
    ),
    "use_eaft eaft_* liger_use_token_scaling neftune_noise_alpha noisy_embedding_alpha": (
        "Remove it to train on the plain cross-entropy."
    ),
    "loraplus_* embedding_lr embedding_lr_scale lr_groups": (
        "Remove it to train every weight at learning_rate."
    ),
    """lr_scheduler_kwargs lr_quadratic_warmup lr_div_factor cosine_min_lr_ratio
    cosine_constant_lr_ratio jagged_restart_*""": (
        "Remove it for a linear warm-up and a plain linear, cosine or constant schedule."
    ),
    "optim_args optim_target_modules adam_beta3 adam_epsilon2": "Remove it to use plain AdamW.",
    "relora relora_* lisa_* peft_layer_replication": "Remove it to train one plain adapter.",
    "peft_layers_to_transform peft_layers_pattern": (
        "Choose the layers with a regex as lora_target_modules."
    ),
    "unfrozen_parameters": "List the modules to train whole as lora_modules_to_save.",
    "peft_trainable_token_indices fix_untrained_tokens mean_resizing_embeddings": (
        "Remove it: added tokens are learnt in any case. To train every token's row, list "
        "embed_tokens and lm_head as lora_modules_to_save."
    ),
    "added_tokens_overrides": "Add the new tokens under tokens or special_tokens.",
    """gptq gptq_* model_quantization_config* nonexpert_quantization nvfp4_* moe_grouped_mode
    dsv4_*_mode gemma4_*_nonexpert qat quantization""": (
        "Remove it, name a float checkpoint as base_model, and set load_in_4bit or load_in_8bit."
    ),
    "llama4_linearized_experts": "Name the original checkpoint as base_model.",
    """model_config overrides_of_model_config model_kwargs overrides_of_model_kwargs rope_scaling
    base_model_config cls_model_config tokenizer_config tokenizer_legacy""": (
        "Remove it to use the checkpoint's own settings, or change them in a copy of the "
        "checkpoint and name that as base_model."
    ),
    "model_config.output_router_logits": "Remove it to train without the routers' balancing loss.",
    "revision_of_model model_revision": (
        "Download that revision, and name its folder as base_model."
    ),
    "s2_attention scaling_softmax* use_pose pose_*": "Remove it to train with ordinary attention.",
    "image_resize_algorithm": "Images are resized as the model's processor does it. Remove it.",
    "pretraining_dataset streaming streaming_* pretrain_* pretraining_*": (
        "Data is read whole. Remove it, and list the data under datasets."
    ),
    "dataset_exact_deduplication min_sample_len dataset_shard_num dataset_shard_idx": (
        "Remove it, and leave the unwanted rows out of the data."
    ),
    "default_system_message": "Give each row that system message, and remove the key.",
    "chat_template_kwargs": "Set them in a copy of the template, and pass its file as --template.",
    "eval_sequence_len": "Remove it to cut held-out rows at sequence_len too.",
    "batch_size": "Set micro_batch_size and gradient_accumulation_steps in its place.",
    "resume_from_checkpoint": "Remove it, and pass --resume.",
    "merge_lora": "Remove it, and run nibbletune merge on the finished run.",
}
_REFUSED = {_Names(names): fix for names, fix in _FIXES.items()}
_SPELT = _TRANSLATED.whole | _ENGINE.whole | set(_ONLY)


def not_implemented(what: str, fix: str) -> str:
    return f"nibbletune does not implement {what}. {fix}"


def check_keys(given: dict[str, Any]) -> None:
    """Refuses whatever would change the result, and lists what is left out."""
    unneeded, measurements = list[str](), list[str]()
    faults: dict[str, list[str]] = {}  # by their fix, so that each is said once
    for key, value in given.items():
        if key in _TRANSLATED:
            continue
        if key in _ONLY:
            if as_number(value) not in _ONLY[key]:
                faults[f"{key} can only be {_ONLY[key][0]}. Remove it to train with that."] = []
        elif refused := _refusal(key, value, given):
            what, fix = refused
            faults.setdefault(fix, []).append(what)
        elif value:
            (measurements if key in _MEASUREMENTS else unneeded).append(key)
    optimizer = str(given.get("optimizer", "adamw_torch"))
    if not re.fullmatch(r"(paged_)?adamw(_\w+)?", optimizer):
        faults[f"The optimizer is AdamW, and cannot be {optimizer}. Set it to adamw_torch."] = []
    if faults:
        raise NibbletuneError(
            " ".join(
                not_implemented(" or ".join(keys), fix) if keys else fix
                for fix, keys in faults.items()
            )
        )
    if "unfrozen_parameters" in unneeded:
        unneeded.remove("unfrozen_parameters")
        log.warning(
            "unfrozen_parameters is taken to freeze the towers, so only the adapter is trained. "
            "List any module to train whole as lora_modules_to_save."
        )
    if unneeded := unneeded + [f"optimizer {optimizer} (AdamW in float32)"] * ("bit" in optimizer):
        log.warning(f"Not needed here: {', '.join(unneeded)}.")
    if measurements:
        log.warning(f"Not measured here, which changes no weight: {', '.join(measurements)}.")


def _refusal(key: str, value: Any, given: dict[str, Any]) -> tuple[str, str] | None:
    """What is not implemented, and the fix."""
    if key == "plugins":
        others = [str(name) for name in value if not _HARMLESS_PLUGIN.fullmatch(str(name))]
        fix = "Remove it from plugins to train without it."
        return (f"the plugin {' or '.join(others)}", fix) if others else None
    if key == "attn_implementation" and value == "s2":
        return "attn_implementation: s2", _fix_for("s2_attention")
    if key in ("model_type", "type_of_model") and "Classification" in str(value):
        return f"{key}: {value}", _fix_for("num_labels")
    if key == "model_config" and value == {"output_router_logits": True}:
        key = "model_config.output_router_logits"
    if _changes_nothing(key, value, given):
        return None
    if fix := _fix_for(key):
        return None if value is False else (key, fix)
    if key in _ENGINE or key in _MEASUREMENTS:
        return None
    if hint := suggestion(key, _SPELT).strip():
        return key, hint
    return None if value is False else (key, "Remove it to train without it.")


def _fix_for(key: str) -> str:
    return next((fix for names, fix in _REFUSED.items() if key in names), "")


def _changes_nothing(key: str, value: Any, given: dict[str, Any]) -> bool:
    """Whether a key that could change the result has a value that does not."""
    match key:
        case "base_model_config" | "tokenizer_config":
            return bool(value == given.get("base_model"))
        case "revision_of_model" | "model_revision":
            return bool(value == "main")
        case "model_config" | "overrides_of_model_config":
            return isinstance(value, dict) and set(value) == {"use_cache"}
        case "model_quantization_config" | "model_quantization_config_kwargs":
            return given.get("model_quantization_config_kwargs") == {"dequantize": True}
        case "dpo_padding_free" | "dpo_use_liger_kernel" | "dpo_use_logits_to_keep":
            return True
        case "dpo_loss_type":
            return value in ("sigmoid", ["sigmoid"])
        case "llama4_linearized_experts":  # only axolotl's own copies store their experts so
            return "linearized" not in str(given.get("base_model")).lower()
        case "unfrozen_parameters" if isinstance(value, list):
            names = [re.sub(r"[\\^$]", "", pattern) for pattern in value]
            names = [name for name in names if not _WHOLE_HEAD.fullmatch(name)]
            return bool(names) and all(map(_WHOLE_LANGUAGE_MODEL.fullmatch, names))
    return False


def as_number(value: Any) -> Any:
    """YAML reads 1e-8 as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
