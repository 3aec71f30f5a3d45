"""What transformers, TRL and torch call our fields, for the hints about unknown fields."""

_FIELDS = {
    "training.globalBatchSize": "batch_size train_batch_size total_train_batch_size",
    "training.microBatchSize": "per_device_train_batch_size per_device_batch_size",
    "training.epochs": "num_train_epochs num_epochs max_epochs",
    "training.steps": "max_steps num_steps train_steps max_train_steps num_training_steps",
    "training.learningRate": "lr",
    "training.minLearningRateRatio": "min_lr min_lr_rate min_lr_ratio min_learning_rate",
    "training.schedule": "lr_scheduler_type lr_scheduler scheduler",
    "training.warmupSteps": "num_warmup_steps",
    "training.betas": "adam_beta1 adam_beta2 beta1 beta2",
    "training.maxGradNorm": "gradient_clipping gradient_clip_val clip_grad_norm",
    "training.seed": "data_seed",
    "training.logEverySteps": "logging_steps logging_strategy",
    "training.evalEverySteps": "eval_steps eval_strategy evaluation_strategy",
    "training.compile": "torch_compile",
    "precision.mode": "bf16 fp16 dtype torch_dtype mixed_precision",
    "sharding.strategy": "fsdp fsdp_config deepspeed",
    "sharding.activationCheckpointing": "gradient_checkpointing",
    "output.uri": "output_dir",
    "output.checkpointEverySteps": "save_steps save_strategy",
    "output.keepCheckpoints": "save_total_limit",
    "model.uri": "model_name model_name_or_path pretrained_model_name_or_path",
    "model.tokenizer": "tokenizer_name tokenizer_name_or_path",
    "model.addTokens": "additional_special_tokens special_tokens",
    "model.lora": "peft peft_config use_peft lora_config adapter",
    "model.lora.rank": "r lora_r lora_rank",
    "model.lora.alpha": "lora_alpha",
    "model.lora.dropout": "lora_dropout",
    "model.lora.targets": "target_modules lora_target_modules",
    "output.keepBest": "load_best_model_at_end",
    "training.evalAtStart": "eval_on_start",
    "data.train": "dataset dataset_name train_dataset train_file",
    "data.eval": "eval_dataset validation_file",
    "data.evalFraction": "test_size validation_split_percentage",
    "data.sequenceLength": "max_length max_seq_length block_size",
    "data.textField": "dataset_text_field",
}
_NO_FIELD = {
    "AdamW's epsilon is always 1e-8": "eps epsilon adam_eps adam_epsilon",
    "The optimizer is always AdamW": "optim optimizer",
    "A step takes as many passes as spec.training.globalBatchSize needs": (
        "gradient_accumulation_steps"
    ),
    "Evaluation uses spec.training.microBatchSize": "per_device_eval_batch_size eval_batch_size",
    "A run resumes by itself in spec.output.uri": "resume_from_checkpoint",
}


def plain(name: object) -> str:
    """Return a name in lower case with no separators, to compare camelCase with snake_case."""
    return str(name).lower().replace("_", "").replace("-", "").strip()


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {plain(name): answer for answer, names in table.items() for name in names.split()}


OUR_FIELDS = _by_name(_FIELDS)
WHY_NO_FIELD = _by_name(_NO_FIELD)
