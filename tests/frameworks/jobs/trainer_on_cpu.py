"""Starts an export for transformers or DeepSpeed where there is no GPU:

    trainer_on_cpu.py hollow|real JOB FLAGS

accelerate shards only on accelerators, so it is told that the CPU is one.
"""

import contextlib
import os
import runpy
import sys

os.environ.update(TORCH_COMPILE_DISABLE="1", ACCELERATE_TORCH_DEVICE="cpu", DS_ACCELERATOR="cpu")

import accelerate
import hollow
import torch
import torch.distributed as dist
import transformers
from finish import finish


def stand_in_for_gpus():
    accelerate.PartialState._prepare_backend = lambda *_: (
        "gloo",
        accelerate.DistributedType.MULTI_GPU,
    )
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    torch.Tensor.cpu = lambda tensor: tensor.contiguous()  # as a copy from a GPU is
    accelerate.accelerator.is_bf16_available = lambda *_: True


def stand_in_for_ring_attention():
    """PyTorch's ring goes round the fused op of GPUs, which here calls that of CPUs."""
    aten = torch.ops.aten

    def forward(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
        cpus = aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = cpus(q, k, v, dropout_p, is_causal, scale=scale)
        unused = [torch.empty(()) for _ in range(3)]
        return out, lse, None, None, q.shape[2], k.shape[2], *unused

    def backward(gradient, q, k, v, out, lse, *rest, scale=None):
        cpus = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return cpus(gradient, q, k, v, out, lse, *rest[4:6], scale=scale)

    def scaled_dot_product_attention(q, k, v, *, is_causal, scale, **_):
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)[0]

    torch.library.impl("aten::_scaled_dot_product_flash_attention", "CPU", forward)
    torch.library.impl("aten::_scaled_dot_product_flash_attention_backward", "CPU", backward)
    torch.nn.functional.scaled_dot_product_attention = scaled_dot_product_attention


def flex_attention(module, q, k, v, *_, s_aux=None, **__):
    out, lse = hollow.attention(q, k, v)
    if s_aux is not None:  # a sink takes its share afterwards
        out = (out * (lse - s_aux[:, None]).sigmoid()[..., None]).to(q.dtype)
    return out.transpose(1, 2).contiguous(), None


def main():
    is_hollow, job = sys.argv[1] == "hollow", sys.argv[2]
    sys.argv = [*sys.argv[2:], "--dataloader_pin_memory=false", "--disable_tqdm=true"]
    stand_in_for_gpus()
    with open(job) as file:
        text = file.read()
    has_zero = "ZERO: dict[str, Any] = {}" not in text
    if has_zero:
        import deepspeed  # which would compile an op for shared memory

        deepspeed.comm.torch.build_shm_op = lambda: None
    losses = []

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            if is_hollow:
                mode.begin_step()

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                losses.append(logs["loss"])

    transformers.trainer.DEFAULT_CALLBACKS.append(Watch)
    with hollow.hollow_job() if is_hollow else contextlib.nullcontext() as mode:
        if is_hollow:
            transformers.AttentionInterface.register("flex_attention", flex_attention)
        else:
            dist.init_process_group("gloo")
        if not has_zero and '"context": 1,' not in text:
            stand_in_for_ring_attention()
        runpy.run_path(job, run_name="__main__")
    finish(losses if not is_hollow and os.environ["RANK"] == "0" else None)


if __name__ == "__main__":
    main()
