"""Starts an export as far as Megatron-LM gets without a GPU or Transformer Engine."""

import contextlib
import io
import os
import sys
import warnings
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

with warnings.catch_warnings(action="ignore"):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training import argument_utils, arguments
    from megatron.training.models.gpt import GPTModelBuilder

# The manual's, and one that does without Transformer Engine.
USERS_FLAGS = "--mock-data --tokenizer-type NullTokenizer --train-iters 10 --lr 1e-4"
USERS_FLAGS += " --no-rope-fusion"
PLAIN_KERNELS = "--transformer-impl local --use-cpu-initialization --no-persist-layer-norm"
PLAIN_KERNELS += " --no-masked-softmax-fusion --no-gradient-accumulation-fusion"
MODEL_CONFIGS = {
    "pretrain_gpt.py": argument_utils.gpt_config_from_args,
    "examples/bert/pretrain_bert.py": argument_utils.bert_config_from_args,
    "examples/t5/pretrain_t5.py": argument_utils.t5_config_from_args,
}


def validate(export, more=""):
    """Megatron-LM's arguments and its config of the run, after all of its checks."""
    devices = export["nodes"] * export["devices_per_node"]
    names = export["environment"] | {"WORLD_SIZE": str(devices), "RANK": "0"}
    words = [export["script"], *export["flags"], *USERS_FLAGS.split(), *more.split()]
    with (
        mock.patch.dict(os.environ, names),
        mock.patch.object(sys, "argv", words),
        mock.patch.object(arguments, "get_device_arch_version", lambda: 9),  # it asks the GPU
        contextlib.redirect_stdout(io.StringIO()),
    ):
        args = arguments.parse_args()
        arguments.validate_args(args)
        model = MODEL_CONFIGS[export["script"]](args)
        config = argument_utils.pretrain_cfg_container_from_args(args, model)
        config.validate()
        return args, config


class _OnHost(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))


@contextlib.contextmanager
def one_rank():
    tracker = type(tensor_parallel.get_cuda_rng_tracker())
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with (
            mock.patch.object(torch.cuda, "current_device", lambda: 0),
            mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
            mock.patch.object(tracker, "fork", lambda *_: contextlib.nullcontext()),
            torch.compiler.set_stance("force_eager"),
            _OnHost(),
        ):
            parallel_state.initialize_model_parallel()
            yield
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def build(export):
    """Inside one_rank(): the model that pretrain_gpt.py would train."""
    _, config = validate(export, PLAIN_KERNELS)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return GPTModelBuilder(config.model).build_model(groups)
