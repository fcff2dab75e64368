"""A job for transformers' Trainer, which takes the flags of TrainingArguments and these:

    --model FOLDER_OR_ID   the model that was planned; --from_scratch reads only its config
    --data FILE            safetensors with `input_ids` and `labels`, a row for each sample.
                           Without it the ids are random, which tries memory and speed.

A script of your own imports this file, and calls in this order:

    args = training_arguments(output_dir="run", learning_rate=1e-5)
    trainer = make_trainer(load_model(FOLDER_OR_ID), args, train_dataset=dataset)
"""

import dataclasses
import fnmatch
import os
from typing import Any

import safetensors.torch
import torch
import torch.distributed.fsdp
import transformers

MODEL: dict[str, Any] = {}
LORA: dict[str, Any] = {}
ARGUMENTS: dict[str, Any] = {}
FSDP: dict[str, Any] = {}
ZERO: dict[str, Any] = {}

CLASSES = {
    "causal": transformers.AutoModelForCausalLM,
    "masked": transformers.AutoModelForMaskedLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
}


def planned_arguments() -> dict[str, Any]:
    if ZERO:
        deepspeed = {
            "zero_optimization": dict(ZERO),
            "bf16": {"enabled": "auto"},
            "fp16": {"enabled": "auto"},
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
        }
        return ARGUMENTS | {"deepspeed": deepspeed}
    # Without this, each device would hold whole gradients between micro-batches.
    reducing = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    found = ARGUMENTS | {"fsdp": True, "fsdp_config": dict(FSDP), "accelerator_config": reducing}
    if MODEL["replicas"] > 1:
        from accelerate import ParallelismConfig

        found["parallelism_config"] = ParallelismConfig(
            dp_replicate_size=MODEL["replicas"], dp_shard_size=MODEL["devices"] // MODEL["replicas"]
        )
    return found


def training_arguments(**yours: Any) -> Any:
    return transformers.TrainingArguments(**planned_arguments() | yours)


def load_model(name: str, from_scratch: bool = False) -> Any:
    """The arguments must exist by now, or each rank reads all the weights."""
    half = torch.float16 if ARGUMENTS["fp16"] else torch.bfloat16
    is_half = ARGUMENTS["bf16"] or ARGUMENTS["fp16"]
    is_partly_frozen = LORA or MODEL["frozen"]  # FSDP2 takes what is trained to fp32 itself
    options = {
        "dtype": half if is_half and (ZERO or is_partly_frozen) else torch.float32,
        "attn_implementation": MODEL["attention"],
    }
    kind = CLASSES[MODEL["task"]]
    config = transformers.AutoConfig.from_pretrained(name).get_text_config()
    if not MODEL["tied"] and MODEL["task"] == "seq2seq":  # it would tie every T5's head
        kind._model_mapping[type(config)]._tied_weights_keys.pop("lm_head.weight", None)
    if from_scratch:
        model = kind.from_config(config, **options)
    else:
        model = kind.from_pretrained(name, config=config, **options)
    model.config.use_cache = False
    layer_type = transformers.modeling_layers.GradientCheckpointingLayer
    layers = [module for module in model.modules() if isinstance(module, layer_type)]
    model._no_split_modules = {type(layer).__name__ for layer in layers}  # FSDP2's units
    if MODEL["checkpointed_layers"]:
        model.activation_checkpointing_enable({"use_reentrant": False})
        for layer in layers[MODEL["checkpointed_layers"] :]:
            layer.gradient_checkpointing = False
    for path, parameter in model.named_parameters():
        if any(fnmatch.fnmatchcase(path, glob) for glob in MODEL["frozen"]):
            parameter.requires_grad_(False)
    if LORA:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    check_counts(model, name)
    return model


def check_counts(model: Any, name: str) -> None:
    sizes = [(getattr(p, "ds_numel", p.numel()), p.requires_grad) for p in model.parameters()]
    found = sum(n for n, _ in sizes), sum(n for n, is_trained in sizes if is_trained)
    planned = int(MODEL["parameters"]), int(MODEL["trained"])
    if any(abs(a - b) > 0.02 * b for a, b in zip(found, planned, strict=True)):
        raise SystemExit(
            f"{name} has {found[0]:,} parameters, and trains {found[1]:,}; the plan is for "
            f"{planned[0]:,} and {planned[1]:,}. Plan again with this model's config.json."
        )


class Embeddings(transformers.TrainerCallback):
    """FSDP2 would gather the embedding again for its backward pass, which does not read it.

    accelerate would also part T5's and BERT's from the modules that share their weights, which
    FSDP2 refuses. So it is not shown them, and they stay with the model as a whole.
    """

    def __init__(self, model: Any) -> None:
        self.model = model.get_base_model() if LORA else model
        if MODEL["task"] != "causal":
            self.model.get_input_embeddings = self.model.get_output_embeddings = lambda: None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        for hidden in ("get_input_embeddings", "get_output_embeddings"):
            vars(self.model).pop(hidden, None)
        embedding = self.model.get_input_embeddings()
        if hasattr(embedding, "set_reshard_after_forward"):
            embedding.set_reshard_after_forward(False)


def make_trainer(model: Any, args: Any, **yours: Any) -> Any:
    if args.world_size != MODEL["devices"]:
        raise SystemExit(
            f"the plan is for {MODEL['devices']} devices, and this job has {args.world_size}; "
            "start it as the top of this file says, or plan again"
        )
    trainer = transformers.Trainer(model=model, args=args, **yours)
    if MODEL["task"] != "causal":  # their loss is a mean, which Trainer would take for a share
        trainer.model_accepts_loss_kwargs = False
    if FSDP:
        trainer.add_callback(Embeddings(model))
    if FSDP and args.bf16:  # accelerate would sum the gradients in bf16
        policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        trainer.accelerator.state.fsdp_plugin.mixed_precision_policy = policy
    return trainer


@dataclasses.dataclass
class Inputs:
    model: str
    from_scratch: bool = False
    data: str | None = None


def read_samples(path: str | None, vocabulary: int, count: int) -> Any:
    lengths = {"input_ids": MODEL["sequence_length"], "labels": MODEL["target_length"]}
    if path is None:
        drawn = torch.Generator().manual_seed(0)
        columns = {
            key: torch.randint(vocabulary, (count, length), generator=drawn)
            for key, length in lengths.items()
        }
    else:
        columns = safetensors.torch.load_file(path)
    for key, length in lengths.items():
        if key not in columns or columns[key].dim() != 2 or columns[key].shape[1] > length:
            raise SystemExit(f"{path} needs `{key}`, in rows of at most {length} ids")
    return torch.utils.data.StackDataset(**{key: ids.long() for key, ids in columns.items()})


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("start this with torchrun, as the top of this file says")
    parser = transformers.HfArgumentParser((Inputs, transformers.TrainingArguments))
    parser.set_defaults(**planned_arguments())
    inputs, args = parser.parse_args_into_dataclasses()
    transformers.set_seed(args.seed)
    model = load_model(inputs.model, inputs.from_scratch)
    batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    samples = read_samples(inputs.data, model.config.vocab_size, 4 * batch)
    trainer = make_trainer(model, args, train_dataset=samples)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    if args.save_strategy != "no":
        trainer.save_model()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
