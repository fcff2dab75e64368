"""Run by test_torch.py on each of 4 ranks: the plans of built-in models, applied and exported. It
also runs the tests of modules, so that the ranks start only once."""

import copy
import functools
import json
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

import peft
import sbp
import sbp.torch
import torch
import transformers
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

sys.path.insert(0, str(Path(__file__).with_name("modules")))
from checks import STRIDE, OnRanks, close, drawn
from families import Families
from loops import Loops
from own_models import OwnModels

__all__ = ["Families", "Loops", "OwnModels"]
STILL = {"dropout_rate": 0.0, "decoder_start_token_id": 0}
T5 = dict(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_heads=4, num_layers=2, **STILL)
UNEVEN_T5 = dict(vocab_size=53, d_model=22, d_kv=5, d_ff=34, num_heads=6, num_layers=1, **STILL)
LLAMA = dict(vocab_size=96, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
LLAMA |= dict(num_attention_heads=8, num_key_value_heads=2, pad_token_id=3)
GPT2 = dict(vocab_size=96, n_embd=32, n_head=4, n_layer=1, n_positions=16)
GPT2 |= dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=1, eos_token_id=1)
BERT = dict(vocab_size=96, hidden_size=32, intermediate_size=48, num_hidden_layers=1)
BERT |= dict(num_attention_heads=4, hidden_dropout_prob=0, attention_probs_dropout_prob=0)

BY_HAND = [
    {"mesh": "4", "strategy": "data"},
    {"mesh": "4", "strategy": "fsdp"},
    {"mesh": "2x2", "strategy": "megatron"},
    {"mesh": "2x2", "strategy": "megatron", "sequence_parallel": True, "zero": 3},
]


def make(kind, **config):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **config)
    maker = {"t5": "Seq2SeqLM", "bert": "PreTraining"}.get(kind, "CausalLM")
    model = getattr(transformers, f"AutoModelFor{maker}").from_config(config)
    with torch.no_grad():  # so that no gain is 1, and no bias 0
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def batch_for(model, samples=8, length=12):
    torch.manual_seed(2)
    vocabulary = model.config.vocab_size
    ids = torch.randint(vocabulary, (samples, length))
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (samples, 1))
    labels = torch.randint(vocabulary, (samples, 4 if model.config.is_encoder_decoder else length))
    labels[0, 1:] = -100
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    if model.config.model_type == "bert":
        batch["next_sentence_label"] = torch.randint(2, (samples,))
    return batch


def plan_for(model, batch, parallel, **train):
    samples, length = batch["input_ids"].shape
    train |= {"global_batch": samples, "sequence_length": length, "accumulation": 1}
    if model.config.is_encoder_decoder:
        train["target_length"] = batch["labels"].shape[1]
    return sbp.plan(model, {"cluster.device": "cpu", "train": train, "parallel": parallel})


@functools.cache
def mesh_of(shape):
    return torch.distributed.init_device_mesh("cpu", shape)


def shard(model, plan):
    mesh = mesh_of(plan.mesh if plan.stages == 1 else (plan.stages, *plan.mesh))
    return sbp.torch.apply(plan, copy.deepcopy(model), mesh)


def export(plan):
    """The names of the exported module, and the lines of its comment that show its use."""
    command = ["sbp", "export", "-", "--to", "torch"]
    text = subprocess.run(
        command, input=json.dumps(plan.data), text=True, capture_output=True, check=True
    ).stdout
    code = {}
    exec(text, code)
    return code, re.findall("^#     (.*)", text, re.MULTILINE)


class BuiltIn(OnRanks):
    def check_built_in(self, model, parallels, prepare=lambda _: None, sizes=(), **train):
        batch = batch_for(model, *sizes)
        expected = model(**batch).loss
        expected.backward()
        for parallel in parallels:
            with self.subTest(type(model).__name__, **parallel):
                plan = plan_for(model, batch, parallel, **train)
                sharded = shard(model, plan)
                prepare(sharded)
                loss = sharded(**batch).loss
                loss.backward()
                close(loss, expected, "loss")
                self.check_gradients(sharded, model)

    def test_their_plans_give_the_unsharded_loss_and_gradients(self):
        self.check_built_in(
            make("t5", **T5), [BY_HAND[2], {"mesh": 2, "stages": 2, "schedule": "1f1b"}]
        )
        self.check_built_in(make("gpt2", **GPT2), BY_HAND[3:4])
        self.check_built_in(make("bert", **BERT), drawn())
        self.check_built_in(make("llama", attn_implementation="eager", **LLAMA), drawn(1))

    def test_so_does_a_gated_t5_whose_sizes_divide_by_nothing(self):
        model = make("t5", feed_forward_proj="gated-gelu", **UNEVEN_T5)
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))  # untied
        self.check_built_in(model, drawn(2), sizes=(5, 7))

    @unittest.skipIf(STRIDE > 1, "the run is sampled")
    def test_so_do_biases_tied_heads_packed_weights_and_norms_on_heads(self):
        some = [BY_HAND[3], *drawn(1, 2)]
        self.check_built_in(make("t5", attn_implementation="eager", **T5), some)
        self.check_built_in(make("qwen2", tie_word_embeddings=True, **LLAMA), some)
        for kind in "phi3", "qwen3", "olmo2":
            self.check_built_in(make(kind, **LLAMA), BY_HAND[3:4])

    @unittest.skipIf(STRIDE > 1, "the run is sampled")
    def test_so_does_each_hand_strategy(self):
        for kind, sizes in ("t5", T5), ("llama", LLAMA), ("gpt2", GPT2):
            self.check_built_in(make(kind, **sizes), [*BY_HAND, {"mesh": "2x2"}])

    def test_so_does_the_models_own_checkpointing(self):
        def prepare(sharded):
            sharded.gradient_checkpointing_enable()
            sharded.enable_input_require_grads()

        self.check_built_in(make("llama", **LLAMA), BY_HAND[3:4], prepare)

    def test_what_the_plan_freezes_or_adapts_is_so(self):
        model = make("llama", **LLAMA)
        batch = batch_for(model)
        sharded = shard(model, plan_for(model, batch, BY_HAND[1], frozen=["*.mlp", "lm_head"]))
        for name, parameter in model.named_parameters():
            parameter.requires_grad = ".mlp." not in name and "lm_head" not in name
        plan = plan_for(model, batch, BY_HAND[2], lora={"rank": 2, "targets": ["q_proj"]})
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(copy.deepcopy(model), config)
        for reference, own in (model, sharded), (adapted, shard(adapted, plan)):
            reference(**batch).loss.backward()
            own(**batch).loss.backward()
            self.check_gradients(own, reference)

    def test_an_optimizer_takes_the_same_steps(self):
        model = make("llama", **LLAMA)
        batch = batch_for(model)
        sharded = shard(model, plan_for(model, batch, BY_HAND[3]))
        split = {
            k: distribute_tensor(v, mesh_of((2, 2)), [Shard(0), Replicate()])
            for k, v in batch.items()
        }
        losses = []
        for own, inputs in (model, batch), (sharded, split):
            optimizer = torch.optim.AdamW(own.parameters(), lr=1e-2)
            for _ in range(3):
                losses.append(own(**inputs).loss)
                losses[-1].backward()
                torch.nn.utils.clip_grad_norm_(own.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        close(torch.stack(losses[3:]).detach(), torch.stack(losses[:3]).detach(), "losses")
        self.assertLess(losses[-1], losses[3] - 0.1)

    def test_bad_ids_and_unlike_batches_raise_on_every_rank(self):
        model = make("llama", **LLAMA)
        batch = batch_for(model)
        sharded = shard(model, plan_for(model, batch, BY_HAND[2]))
        for name, value, error in (
            ("input_ids", 96, IndexError),
            ("labels", 96, IndexError),
            ("labels", -1, IndexError),
            ("input_ids", torch.distributed.get_rank() // 3, sbp.InputError),
        ):
            wrong = batch[name].clone()
            wrong[1, 3] = value
            with self.assertRaises(error):
                sharded(**(batch | {name: wrong}))

    def test_gpt2s_own_attention_runs_on_the_exported_shards_of_its_heads(self):
        model = make("gpt2", **GPT2)
        code, _ = export(plan_for(model, batch_for(model), BY_HAND[2] | {"zero": 0}))
        mesh, prefix = mesh_of((2, 2)), "transformer.h.0.attn."
        whole = model.get_submodule(prefix[:-1])
        own = copy.deepcopy(whole)
        for name in "c_attn.weight", "c_attn.bias":
            shape, layout = code["BY_HEADS"][prefix + name]
            shards = distribute_tensor(whole.get_parameter(name).data.reshape(shape), mesh, layout)
            own.get_parameter(name).data = shards.to_local().flatten(-3)
        layout = code["PARAMETERS"][prefix + "c_proj.weight"]
        own.c_proj.weight.data = distribute_tensor(whole.c_proj.weight, mesh, layout).to_local()
        own.c_proj.bias.data /= 2
        own.split_size, own.num_heads, own.c_attn.nf = 16, 2, 48
        x = torch.randn(2, 12, 32)
        with torch.no_grad():
            term = own(x)[0]
            torch.distributed.all_reduce(term, group=mesh.get_group(1))
            close(term, whole(x)[0], "attention")

    def test_the_exports_comment_runs_as_it_stands(self):
        model = make("llama", **LLAMA)
        pins = {"strategy": "data", "pins": {"lm_head.weight": "S0"}}
        for stages, rows in (1, [24] * 4), (2, [0, 0, 48, 48]):
            parallel = pins | {"mesh": 4 // stages, "stages": stages}
            code, usage = export(plan_for(model, batch_for(model), parallel))
            code |= vars(torch.distributed.tensor) | {"torch": torch, "name": "lm_head.weight"}
            code["weight"] = model.lm_head.weight.detach()
            exec("\n".join(usage[:-1]), code)
            local = eval(usage[-1], code).to_local()
            self.assertEqual(len(local), rows[torch.distributed.get_rank()])

    def test_the_warning_of_uneven_splits_is_given_just_where_dtensor_differs(self):
        for rows in range(1, 14):
            for mesh, layout in ("4", "S0"), ("2x2", "S0,S0"):
                model = make(
                    "llama",
                    **(
                        LLAMA
                        | {
                            "vocab_size": rows,
                            "pad_token_id": None,
                            "bos_token_id": 0,
                            "eos_token_id": 0,
                        }
                    ),
                )
                parallel = {"mesh": mesh, "strategy": "data", "pins": {"lm_head.weight": layout}}
                plan = plan_for(model, batch_for(model), parallel)
                ours = sbp.reshard([rows], mesh, layout, layout)["shards"]["from"]
                theirs = distribute_tensor(
                    torch.arange(rows), mesh_of(plan.mesh), [Shard(0)] * len(plan.mesh)
                )
                pieces = [None] * 4
                torch.distributed.all_gather_object(pieces, theirs.to_local().tolist())
                differs = pieces != [list(range(*extent)) for (extent,) in ours]
                warned = any("lm_head" in line for line in plan.export("torch")["warnings"])
                self.assertEqual(warned, differs, (rows, mesh))

    def test_a_plan_that_does_not_suit_is_refused_before_anything_changes(self):
        model = make("llama", **LLAMA)
        batch = batch_for(model)
        other = make("llama", **(LLAMA | {"intermediate_size": 64}))
        for plan, message in (
            (plan_for(other, batch, BY_HAND[0]), r"\(64, 32\) in the plan"),
            (
                plan_for(model, batch, {"mesh": 2, "stages": 2, "schedule": "zero_bubble"}),
                "target=torch",
            ),
            (plan_for(model, batch, BY_HAND[0], lora={"rank": 4}), "the model has no .*lora_A"),
            (plan_for(model, batch, {"mesh": 8}), "needs 8 ranks, and there are 4"),
        ):
            with self.assertRaisesRegex(sbp.InputError, message):
                sbp.torch.apply(plan, model)
        self.assertFalse(any(isinstance(p, DTensor) for p in model.parameters()))
        sbp.torch.apply(plan_for(model, batch, BY_HAND[0]), model)
        with self.assertRaisesRegex(sbp.InputError, "sharded already"):
            sbp.torch.apply(plan_for(model, batch, BY_HAND[0]), model)


if __name__ == "__main__":
    torch.distributed.init_process_group(
        "gloo", os.environ["SBP_TEST_STORE"], world_size=4, rank=int(os.environ["RANK"])
    )
    with open(os.devnull, "w") as nowhere:
        stream = nowhere if torch.distributed.get_rank() else None
        runner = unittest.TextTestRunner(stream, verbosity=2)
        result = unittest.main(testRunner=runner, exit=False).result
    torch.distributed.destroy_process_group()
    raise SystemExit(not result.wasSuccessful())
