"""Run by test_megatron.py on each of 2 ranks: trains the exports in a folder's exports.json.

The parser, model, gradient buffers, schedule and optimizer are Megatron-LM's. The last rank writes
each step's loss to losses.json.
"""

import contextlib
import datetime
import io
import json
import os
import sys
import warnings
from pathlib import Path

import megatron_on_cpu
import torch
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.models.gpt import GPTModelBuilder

STEPS, RATE = 6, 3e-3


def forward(batches, model):
    def mean(losses):
        return losses.mean(), losses.mean().detach()

    ids = next(batches)
    inputs, labels = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
    positions = torch.arange(inputs.shape[1]).expand_as(inputs)
    return model(inputs, positions, None, labels=labels), mean


def train(export):
    run = megatron_on_cpu.validate_plain(export)
    config = run.model.transformer
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
    )
    groups = ProcessGroupCollection.use_mpu_process_groups()
    torch.manual_seed(1)
    chunks = GPTModelBuilder(run.model).build_distributed_models(groups, run.ddp)
    run.optimizer.lr = RATE
    optimizer = get_megatron_optimizer(run.optimizer, chunks)
    config.finalize_model_grads_func = finalize_model_grads
    config.no_sync_func = chunks[0].no_sync

    samples, length = run.train.micro_batch_size, config.max_seq_length_per_sample
    torch.manual_seed(2)
    ids = torch.randint(run.model.vocab_size, (run.train.global_batch_size, length + 1))
    batches = ids.chunk(groups.dp.size())[groups.dp.rank()].split(samples)
    losses = []
    for _ in range(STEPS):
        chunks[0].zero_grad_buffer()
        optimizer.zero_grad()
        parts = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(batches),
            model=chunks,
            num_microbatches=len(batches),
            seq_length=length,
            micro_batch_size=samples,
            forward_only=False,
        )
        optimizer.step()
        losses.append(float(sum(parts)) / len(batches))
    parallel_state.destroy_model_parallel()
    return losses


def main(folder, rank):
    warnings.simplefilter("ignore")
    torch.distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), datetime.timedelta(seconds=120), 2, rank
    )
    with megatron_on_cpu.without_gpu(), contextlib.redirect_stdout(io.StringIO()):
        runs = [train(export) for export in json.loads((folder / "exports.json").read_text())]
    if rank == 1:
        (folder / "losses.json").write_text(json.dumps(runs))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
