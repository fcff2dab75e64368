"""What a training loop does with a sharded model."""

import copy
import os
import shutil
from pathlib import Path

import sbp
import sbp.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
import zoo
from checks import STRIDE, OnRanks, close, plan_of, shard, whole
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

ZERO_1 = {"strategy": "data", "mesh": 4, "zero": 1}
MIXED = {"tp": 2, "zero": 3, "stages": 1}
STAGES = {"mesh": 2, "stages": 2}


def tied_llama():
    model, inputs = zoo.tiny(zoo.llama)
    model.config.tie_word_embeddings = True
    model.tie_weights()
    model.lm_head.weight = model.model.embed_tokens.weight
    return model, inputs


def halves(inputs):
    return [{name: x.chunk(2)[half] for name, x in inputs.items()} for half in range(2)]


def train(model, batches, steps=3, optimizer=None):
    """With clipping that bites."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    losses = []
    for step in range(steps):
        for batch in batches:
            losses.append(model(**batch).loss / len(batches))
            losses[-1].backward()
        losses.append(whole(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
    return torch.stack(losses).detach()


class Loops(OnRanks):
    def folder(self):
        path = Path(os.environ["SBP_TEST_STORE"].removeprefix("file://")).with_name("saved")
        self.addCleanup(lambda: dist.get_rank() or shutil.rmtree(path, ignore_errors=True))
        self.addCleanup(dist.barrier)
        dist.barrier()
        return path

    def test_steps_are_those_of_one_device_for_any_number_of_micro_batches(self):
        model, inputs = zoo.tiny(zoo.llama)
        parts = halves(inputs)
        expected = train(copy.deepcopy(model), parts)
        for parallel, planned in (ZERO_1, 1), (ZERO_1, 3), (MIXED, 2):
            plan = plan_of(model, parts[0], parallel, **{"train.accumulation": planned})
            close(train(shard(model, plan), parts), expected, f"{parallel} {planned}")

    def test_gradients_are_reduced_once_a_step_into_the_optimizers_shards(self):
        model, inputs = zoo.tiny(zoo.llama)
        sharded = shard(model, plan_of(model, inputs, ZERO_1, **{"train.accumulation": 2}))
        weight = sharded.lm_head.weight
        self.assertEqual(weight.to_local().numel(), weight.numel() // 4)
        sharded(**inputs).loss.backward()
        self.assertTrue(weight.grad.placements[0].is_partial())
        sharded(**inputs).loss.backward()
        self.assertEqual(weight.grad.placements, weight.placements)

    def test_a_steps_batch_runs_under_the_pipelines_schedule(self):
        model, inputs = tied_llama()
        expected = train(copy.deepcopy(model), [inputs])
        for parallel, count in (STAGES | {"interleave": 1}, 4), (ZERO_1, 2):
            settings = {"train": {"global_batch": 8, "accumulation": count}}
            sharded = shard(model, plan_of(model, inputs, parallel, **settings))
            close(train(sharded, [inputs]), expected, f"{parallel}")
        with self.assertWarnsRegex(sbp.PlanWarning, "stages take turns"):
            shard(model, plan_of(model, inputs, STAGES, **settings))(**halves(inputs)[0])
        config = transformers.LlamaConfig(**zoo.GROUPED | {"num_hidden_layers": 4})
        model = transformers.LlamaForCausalLM(config)
        self.check(model, inputs, [STAGES | {"interleave": 2}], train={"global_batch": 8})

    def test_a_batch_of_another_shape_or_kind_works(self):
        model, inputs = zoo.tiny(zoo.MODELS["mixtral"])
        sharded = shard(model, plan_of(model, inputs, MIXED))
        for samples, length in (3, 7), (1, 5):
            other = zoo.text(model.config, samples, length, padded=True)
            for own in model, sharded:
                own.zero_grad()
                own(**other, num_items_in_batch=torch.tensor(5)).loss.backward()
            self.check_gradients(sharded, model)
        with torch.no_grad():
            ids = inputs["input_ids"]
            close(sharded.eval()(ids).logits, model.eval()(ids).logits, "logits")
        with self.assertRaisesRegex(sbp.InputError, r"generate\(\) and caches"):
            sharded.generate(ids, max_new_tokens=1)

    def test_weights_are_masters_in_fp32_under_a_plan_in_bf16(self):
        for name in "qwen3", "mixtral":
            model, inputs = zoo.tiny(zoo.MODELS[name])
            sharded = shard(model, plan_of(model, inputs, ZERO_1, **{"train.precision": "bf16"}))
            outputs = sharded(**inputs)
            self.assertEqual(outputs.logits.dtype, torch.bfloat16)
            outputs.loss.backward()
            model(**inputs).loss.backward()
            self.assertEqual({p.grad.dtype for p in sharded.parameters()}, {torch.float32})
            close(sharded.lm_head.weight, model.lm_head.weight, "master", share=0)
            close(sharded.lm_head.weight.grad, model.lm_head.weight.grad, "gradient", share=0.1)
        warned = self.assertWarnsRegex(sbp.PlanWarning, "as it was planned, also under autocast")
        with warned, torch.autocast("cpu", torch.float16):
            self.assertEqual(sharded(**inputs).logits.dtype, torch.bfloat16)

    def test_a_model_on_meta_is_initialised_and_takes_a_checkpoint_of_another_plan(self):
        model, inputs = tied_llama()
        folder, first = self.folder(), shard(model, plan_of(model, inputs, STAGES))
        optimizer = torch.optim.AdamW(first.parameters(), lr=0.01)
        train(first, [inputs], 1, optimizer)
        dcp.save(
            dict(zip("mo", get_state_dict(first, optimizer), strict=True)), checkpoint_id=folder
        )
        expected = train(first, [inputs], 2, optimizer)
        with torch.device("meta"):
            second = transformers.LlamaForCausalLM(model.config)
        sbp.torch.apply(plan_of(second, inputs, MIXED), second)
        self.assertAlmostEqual(float(whole(second.lm_head.weight).std()), 0.02, delta=0.002)
        self.assertIs(second.lm_head.weight, second.model.embed_tokens.weight)
        optimizer = torch.optim.AdamW(second.parameters(), lr=0.01)
        state = dict(zip("mo", get_state_dict(second, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(second, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        close(train(second, [inputs], 2, optimizer), expected, "losses", share=1e-4)

    def test_torch_compile_fuses_kernels_and_keeps_the_numbers(self):
        model, inputs = zoo.tiny(zoo.llama)
        sharded = shard(model, plan_of(model, inputs, MIXED))
        torch._dynamo.utils.counters.clear()
        with torch._dynamo.config.patch(automatic_dynamic_shapes=False):
            torch.compile(sharded, backend="aot_eager")(**inputs).loss.backward()
        model(**inputs).loss.backward()
        self.check_gradients(sharded, model)
        self.assertGreater(torch._dynamo.utils.counters["stats"]["unique_graphs"], 1)

    def trainer(self, model, folder, calls):
        torch.manual_seed(5)
        rows = [torch.randint(4, 90, (5 + index % 3,)) for index in range(16)]

        def collate(batch):
            ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=3)
            return dict(
                input_ids=ids, attention_mask=(ids != 3).long(), labels=ids.where(ids != 3, -100)
            )

        settings = dict(
            max_steps=2, learning_rate=0.01, logging_steps=1, use_cpu=True, save_steps=1
        )
        settings |= dict(per_device_train_batch_size=2 // calls, gradient_accumulation_steps=calls)
        settings |= dict(per_device_eval_batch_size=2, max_grad_norm=0.1, disable_tqdm=True)
        settings |= dict(train_sampling_strategy="sequential", lr_scheduler_type="constant")
        given = transformers.TrainingArguments(folder, **settings)
        trainer = transformers.Trainer(model, given, collate, rows, rows[:8])
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer, [collate(rows[start : start + 8]) for start in (0, 8)], collate(rows[:8])

    def test_transformers_trainer_takes_the_same_steps_saves_and_resumes(self):
        model, inputs = zoo.tiny(zoo.llama)
        folder = self.folder()
        cases = [(MIXED, 2), (STAGES | {"interleave": 1}, 1), (STAGES, 2)]
        for parallel, calls in cases[: 2 if STRIDE > 1 else 3]:
            plan = plan_of(model, inputs, parallel, train={"global_batch": 8, "accumulation": 2})
            reference = copy.deepcopy(model)
            trainer, batches, held_out = self.trainer(shard(model, plan), folder, calls)
            trainer.train()
            optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, weight_decay=0)
            for batch in batches:
                train(reference, [batch], 1, optimizer)
            expected = reference(**held_out)
            logged = trainer.state.log_history[0]["loss"]
            self.assertAlmostEqual(logged, float(model(**batches[0]).loss), delta=1e-3)
            predicted = trainer.predict(trainer.eval_dataset)
            self.assertAlmostEqual(predicted.metrics["test_loss"], float(expected.loss), delta=1e-3)
            close(
                torch.tensor(predicted.predictions[:, :5]), expected.logits[:, :5], "logits", 1e-3
            )
            again, _, _ = self.trainer(shard(model, plan), folder, calls)
            again.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
            again.save_model(folder / "final")
            saved = transformers.LlamaForCausalLM.from_pretrained(folder / "final")
            close(saved(**held_out).logits, expected.logits, "logits", share=1e-3)
