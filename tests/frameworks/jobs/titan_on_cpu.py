"""Starts an export for torchtitan where there is no GPU: titan_on_cpu.py hollow|real JOB FLAGS.

The parser, the trainer and the parallelism are torchtitan's. The device, the fused attention
and what Gloo lacks have stand-ins.
"""

import contextlib
import os
import runpy
import sys
import types

import hollow
import torch
import torch.distributed as dist
from finish import finish
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.nn.attention.flex_attention import create_mask
from torchtitan.tools import utils

torch.compile = lambda function, **_: function  # for masks and attention alone
utils.device_type = "cpu"
utils.get_local_device = lambda: torch.device("cpu")
utils.device_module = types.SimpleNamespace(
    set_device=lambda _: None,
    current_device=lambda: 0,
    synchronize=lambda: None,
    empty_cache=lambda: None,
    reset_peak_memory_stats=lambda: None,
    memory_stats=lambda _: {},
    get_device_name=lambda _: "H100",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1 << 36),
)


@contextlib.contextmanager
def autocast(device_type, dtype):
    """PyTorch's own would refuse fp32 on a CPU, in which the routers work."""
    torch.set_autocast_dtype(device_type, dtype)
    torch.set_autocast_enabled(device_type, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, False)


def plain_attention(q, k, v, *, block_mask, scale, **_):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    mask = create_mask(block_mask.mask_mod, q.shape[0], 1, q.shape[2], k.shape[2], "cpu")
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ v, types.SimpleNamespace(lse=scores.logsumexp(-1))


def hollow_attention(q, k, v, **_):
    out, lse = hollow.attention(q, k, v)
    return out, types.SimpleNamespace(lse=lse)


def uneven_all_to_all(received, sent, group, **_):
    """Gloo takes pieces of unequal sizes only in one tensor."""
    rows = [[len(piece) for piece in pieces] for pieces in (received, sent)]
    whole = torch.cat(received)
    dist.all_to_all_single(whole, torch.cat(sent), *rows, group=group)
    torch._foreach_copy_(received, whole.split(rows[0]))


def plain_sums(*_, **__):
    """torchtitan has FSDP2 multiply its gradients by 1 as it sums them, which Gloo cannot."""
    return None, None, dist.ReduceOp.SUM, dist.ReduceOp.SUM


def batches(trainer, _):
    """Each step has the same samples, of which a replica takes its part."""
    training, dims = trainer.config.training, trainer.parallel_dims
    replicas = dims.dp_replicate * dims.dp_shard
    own = dims.get_mesh("batch").get_local_rank() if replicas > 1 else 0
    size = training.local_batch_size // trainer.num_pipeline_parallel_microbatches
    shape = training.global_batch_size, training.seq_len + 1
    drawn = torch.Generator().manual_seed(0)
    ids = torch.randint(trainer.model_config.vocab_size, shape, generator=drawn)
    positions = torch.arange(training.seq_len).repeat(size, 1)
    while True:
        for rows in ids.chunk(replicas)[own].split(size):
            yield {"input": rows[:, :-1].clone(), "positions": positions}, rows[:, 1:].clone()


def main():
    from torchtitan.components import metrics, tokenizer
    from torchtitan.distributed.activation_checkpoint import SelectiveAC
    from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataLoader
    from torchtitan.models.common.attention import FlexAttention
    from torchtitan.models.common.decoder import Decoder
    from torchtitan.trainer import Trainer

    is_hollow, job = sys.argv[1] == "hollow", sys.argv[2]
    sys.argv = sys.argv[2:]
    tokenizer.HuggingFaceTokenizer.Config.build = lambda *_, **__: None
    HuggingFaceTextDataLoader.Config.build = lambda *_, **__: None
    Trainer.batch_generator = batches
    torch.autocast = autocast
    FlexAttention._compiled_flex_attn = hollow_attention if is_hollow else plain_attention
    saved = SelectiveAC.get_save_ops
    SelectiveAC.get_save_ops = lambda self: saved(self) | {torch.ops.hollow.attention.default}
    losses, step = [], Trainer.train_step
    metrics.MetricsProcessor.log = lambda _, step, loss, *__, **___: losses.append(loss)

    with hollow.hollow_job() if is_hollow else contextlib.nullcontext() as mode:
        if is_hollow:
            Decoder.get_attention_masks = mode.unseen(Decoder.get_attention_masks)
            Trainer.train_step = lambda *args: (mode.begin_step(), step(*args))
        else:
            dist.init_process_group("gloo")
            dist.all_to_all = uneven_all_to_all
            _fsdp_collectives._get_gradient_divide_factors = plain_sums
            norm = torch.nn.functional.rms_norm  # a GPU's gives a contiguous result
            torch.nn.functional.rms_norm = lambda x, *rest: norm(x.contiguous(), *rest)
        runpy.run_path(job, run_name="__main__")
    finish(
        losses
        if not is_hollow and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
        else None
    )


if __name__ == "__main__":
    main()
