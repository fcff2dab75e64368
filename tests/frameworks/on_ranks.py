"""Run by test_torch.py on each of 4 ranks: sharded models against the same models on one rank."""

import copy
import functools
import json
import os
import re
import subprocess
import unittest
import warnings

import sbp
import sbp.torch
import torch
import transformers
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

SEEDS = int(os.environ.get("SBP_TEST_SEEDS", "4"))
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
    {"mesh": "2x2"},
]
DRAWN = [
    {"mesh": "2x2" if seed % 4 else "4", "strategy": "random", "seed": seed}
    for seed in range(SEEDS)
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
    return sbp.torch.apply(plan, copy.deepcopy(model), mesh_of(plan.mesh))


def export(plan):
    """The names of the exported module, and the lines of its comment that show its use."""
    command = ["sbp", "export", "-", "--to", "torch"]
    text = subprocess.run(
        command, input=json.dumps(plan.data), text=True, capture_output=True, check=True
    ).stdout
    code = {}
    exec(text, code)
    return code, re.findall("^#     (.*)", text, re.MULTILINE)


def close(actual, expected, name):
    scale = max(float(expected.abs().max()), 1e-2)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * scale, msg=lambda m: name + m)


class OnRanks(unittest.TestCase):
    def setUp(self):
        warnings.simplefilter("ignore", sbp.PlanWarning)

    def check(self, model, parallels, prepare=lambda sharded: None, **sizes):
        batch = batch_for(model, **sizes)
        expected = model(**batch).loss
        expected.backward()
        for parallel in parallels:
            with self.subTest(parallel):
                plan = plan_for(model, batch, parallel)
                sharded = shard(model, plan)
                prepare(sharded)
                loss = sharded(**batch).loss
                loss.backward()
                self.assertIs(type(loss), torch.Tensor)
                close(loss.detach(), expected.detach(), "loss")
                for name, exported in plan.export("torch")["parameters"].items():
                    parameter = sharded.get_parameter(name)
                    placements = tuple(eval(text) for text in exported["placements"])
                    self.assertEqual(parameter.placements, placements, name)
                    self.assertEqual(parameter.grad.placements, placements, name)
                    close(parameter.grad.full_tensor(), model.get_parameter(name).grad, name)

    def test_t5_gives_the_unsharded_loss_and_gradients(self):
        self.check(make("t5", **T5), BY_HAND + DRAWN)

    def test_so_does_a_gated_t5_whose_sizes_divide_by_nothing(self):
        model = make("t5", feed_forward_proj="gated-gelu", **UNEVEN_T5)
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))  # untied
        self.check(model, BY_HAND + DRAWN, samples=5, length=7)

    def test_so_does_a_llama(self):
        self.check(make("llama", **LLAMA), BY_HAND + DRAWN)

    def test_so_does_gpt2(self):
        self.check(make("gpt2", **GPT2), BY_HAND + DRAWN)

    def test_so_do_eager_attention_biases_and_tied_heads(self):
        some = [BY_HAND[3], *DRAWN[1::2]]
        self.check(make("t5", attn_implementation="eager", **T5), some)
        self.check(make("llama", attn_implementation="eager", **LLAMA), some)
        self.check(make("qwen2", tie_word_embeddings=True, **LLAMA), some)
        self.check(make("bert", **BERT), some)

    def test_so_do_later_families_with_packed_weights_and_norms_on_heads(self):
        for kind in "phi3", "qwen3", "olmo2":
            self.check(make(kind, **LLAMA), BY_HAND[3:4])

    def test_so_does_recomputation(self):
        model = make("llama", **LLAMA)
        self.check(model, BY_HAND[3:4], lambda sharded: sharded.gradient_checkpointing_enable())

    def test_what_the_plan_freezes_gets_no_gradient(self):
        model = make("llama", **LLAMA)
        batch = batch_for(model)
        model(**batch).loss.backward()
        for parallel in BY_HAND:
            sharded = shard(model, plan_for(model, batch, parallel, frozen=["*.mlp", "lm_head"]))
            sharded(**batch).loss.backward()
            for name, parameter in sharded.named_parameters():
                if ".mlp." in name or "lm_head" in name:
                    self.assertIsNone(parameter.grad, name)
                else:
                    close(parameter.grad.full_tensor(), model.get_parameter(name).grad, name)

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

    def test_under_autocast_the_loss_is_fp32(self):
        model = make("t5", **T5)
        batch = batch_for(model)
        sharded = shard(model, plan_for(model, batch, BY_HAND[2]))
        with torch.autocast("cpu"):
            torch.testing.assert_close(
                sharded(**batch).loss, model(**batch).loss, rtol=1e-2, atol=0
            )

    def test_the_work_is_split_as_planned(self):
        model = make("llama", **LLAMA)
        batch = batch_for(model)
        sharded = shard(model, plan_for(model, batch, BY_HAND[2]))
        seen = {}
        for name in "model.layers.1.mlp.up_proj", "model.layers.1.self_attn.o_proj", "lm_head":
            sharded.get_submodule(name).register_forward_hook(
                lambda _, inputs, output, name=name: seen.update({name[-7:]: (inputs[0], output)})
            )
        sharded(**batch)
        self.assertEqual(seen["up_proj"][1].to_local().shape, (4, 12, 24))
        self.assertEqual(seen[".o_proj"][0].to_local().shape, (4, 12, 16))
        self.assertEqual(seen["lm_head"][1].to_local().shape, (4, 12, 48))

    def test_gpt2_makes_only_a_ranks_own_heads(self):
        model = make("gpt2", **GPT2)
        batch = batch_for(model)
        sharded = shard(model, plan_for(model, batch, BY_HAND[2]))
        seen = []
        sharded.transformer.h[0].attn.c_attn.register_forward_hook(
            lambda _, inputs, output: seen.extend(output.split(32, dim=2))
        )
        sharded(**batch)
        self.assertEqual([part.to_local().shape for part in seen], [(4, 12, 16)] * 3)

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

    def test_dropout_agrees_between_copies_and_differs_between_shards(self):
        model = make("t5", **(T5 | {"dropout_rate": 0.3})).train()
        batch = {name: rows[1:2].repeat(8, 1) for name, rows in batch_for(model).items()}
        sharded = shard(model, plan_for(model, batch, BY_HAND[2]))
        torch.manual_seed(torch.distributed.get_rank())
        hidden = sharded.encoder(batch["input_ids"]).last_hidden_state
        self.assertIsInstance(hidden, DTensor)
        ranks = [torch.empty_like(hidden.to_local()) for _ in range(4)]
        torch.distributed.all_gather(ranks, hidden.to_local().detach())
        self.assertTrue(torch.equal(ranks[0], ranks[1]))
        self.assertFalse(torch.equal(ranks[0] == 0, ranks[2] == 0))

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
            (plan_for(model, batch, {"mesh": 2, "stages": 2}), "parallel.stages=1"),
            (plan_for(model, batch, BY_HAND[0], lora={"rank": 4}), "cannot shard LoRA's adapters"),
            (plan_for(model, batch, {"mesh": 8}), "needs 8 ranks, and there are 4"),
        ):
            with self.assertRaisesRegex(sbp.InputError, message):
                sbp.torch.apply(plan, model)
        experts = make("mixtral", **LLAMA)
        with self.assertRaisesRegex(sbp.InputError, "cannot shard a mixture of experts"):
            sbp.torch.apply(plan_for(experts, batch, BY_HAND[0]), experts)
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
