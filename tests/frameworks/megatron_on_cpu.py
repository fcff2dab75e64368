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
    from megatron.core.models import backends
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import (
        multi_latent_attention,
        transformer_block,
        transformer_config,
    )
    from megatron.core.transformer.moe import moe_utils, token_dispatcher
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


FUSED = "permute permute_with_probs unpermute sort_chunks_by_index sort_chunks_by_index_with_probs"


def validate(export, more=""):
    """Megatron-LM's arguments and its config of the run, after all of its checks."""
    devices = export["nodes"] * export["devices_per_node"]
    names = export["environment"] | {"WORLD_SIZE": str(devices), "RANK": os.getenv("RANK", "0")}
    words = [export["script"], *export["flags"], *USERS_FLAGS.split(), *more.split()]
    with (
        mock.patch.dict(os.environ, names),
        mock.patch.object(sys, "argv", words),
        mock.patch.object(arguments, "get_device_arch_version", lambda: 9),  # it asks the GPU
        mock.patch.object(torch.cuda, "get_device_capability", lambda: (9, 0)),
        mock.patch.object(transformer_config, "is_te_min_version", lambda *_: True),
        mock.patch.multiple(moe_utils, **{f"fused_{name}": mock.DEFAULT for name in FUSED.split()}),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        args = arguments.parse_args()
        arguments.validate_args(args)
        model = MODEL_CONFIGS[export["script"]](args)
        config = argument_utils.pretrain_cfg_container_from_args(args, model)
        config.validate()
        return args, config


def validate_plain(export):
    """The config of the run, with PyTorch's kernels in place of Transformer Engine's."""
    flags = [flag for flag in export["flags"] if flag != "--moe-permute-fusion"]
    return validate(export | {"flags": flags}, PLAIN_KERNELS)[1]


class _Norm(torch.nn.Module):
    """For gains centred on 0, which only Transformer Engine has."""

    def __init__(self, config, hidden_size, eps):
        super().__init__()
        self.eps, self.has_bias = eps, config.normalization == "LayerNorm"
        self.weight = torch.nn.Parameter(torch.zeros(hidden_size))
        self.bias = torch.nn.Parameter(torch.zeros(hidden_size)) if self.has_bias else None

    def forward(self, x):
        if self.has_bias:
            return torch.layer_norm(x, self.weight.shape, 1 + self.weight, self.bias, self.eps)
        return torch.rms_norm(x, self.weight.shape, 1 + self.weight, self.eps)


class _LatentAttention(torch.nn.Module):
    """For keys and values of different depths, which only Transformer Engine takes."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        heads = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads, is_causal=True, scale=self.scale).permute(2, 0, 1, 3).flatten(2)


class _OnHost(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))


def _to_host(tensor, as_numpy=False, **_):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


@contextlib.contextmanager
def without_gpu():
    tracker = type(tensor_parallel.get_cuda_rng_tracker())
    with (
        mock.patch.object(torch.cuda, "current_device", lambda: 0),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
        mock.patch.object(torch.cuda, "current_stream", mock.MagicMock()),
        mock.patch.object(torch.cuda, "Stream", mock.MagicMock()),
        mock.patch.object(torch.cuda, "stream", lambda _: contextlib.nullcontext()),
        mock.patch.object(torch.cuda, "synchronize", lambda: None),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        mock.patch.object(torch.Tensor, "record_stream", lambda *_: None),
        mock.patch.object(token_dispatcher, "maybe_move_tensor_to_cpu", _to_host),
        mock.patch.object(multi_latent_attention, "QuantizedTensor", ()),
        mock.patch.object(tracker, "fork", lambda *_: contextlib.nullcontext()),
        torch.compiler.set_stance("force_eager"),
        _OnHost(),
    ):
        yield


@contextlib.contextmanager
def one_rank():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with without_gpu():
            parallel_state.initialize_model_parallel()
            yield
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def build(export):
    """Inside one_rank(): the model that pretrain_gpt.py would train."""
    model = validate_plain(export).model
    with contextlib.ExitStack() as patches:
        if model.layernorm_zero_centered_gamma:
            patches.enter_context(mock.patch.object(backends, "WrappedTorchNorm", _Norm))
            patches.enter_context(mock.patch.object(transformer_block, "LayerNormImpl", _Norm))
        if model.multi_latent_attention:
            patches.enter_context(
                mock.patch.object(backends, "DotProductAttention", _LatentAttention)
            )
        return GPTModelBuilder(model).build_model(ProcessGroupCollection.use_mpu_process_groups())
