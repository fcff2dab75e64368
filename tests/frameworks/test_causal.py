"""sbp train beside transformers and PEFT: every causal family, its checkpoints and its adapters."""

import importlib.util
import json
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

ROOT = Path(__file__).resolve().parents[2]
GOLDEN = ROOT / "tests/data/causal-golden"
SPEC = importlib.util.spec_from_file_location("tiny", ROOT / "tests/data/models/make_expected.py")
TINY = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(TINY)
UNTRAINED = ("bert", "umt5", "qwen3_5", "llama4")
CHANGED = {
    "deepseek_v2": {"qk_nope_head_dim": 2, "kv_lora_rank": 6},  # PyTorch needs these even
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "opt": {"dropout": 0.0},
}
OPTIMIZER = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.01}


def load(folder, auto=transformers.AutoModelForCausalLM):
    """PyTorch's attention has no cap, and Falcon's own adds ALiBi twice."""
    is_falcon = "falcon" in (Path(folder) / "config.json").read_text()
    model, about = auto.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="sdpa" if is_falcon else "eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(about.values()), about
    return model.eval()


def take_steps(model, batch, steps, **settings):
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, **(settings or OPTIMIZER))
    history = []
    for _ in range(steps):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        history += [loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1).item()]
        optimizer.step()
        optimizer.zero_grad()
    return history


class CausalTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)

    def sbp(self, ranks, command, config, *flags, **settings):
        launcher = [ROOT / "scripts/mpirun.sh", "-n", str(ranks)] if ranks > 1 else []
        flags += tuple(f"--set={key}={json.dumps(value)}" for key, value in settings.items())
        done = subprocess.run(
            [*launcher, ROOT / "build/bin/sbp", command, *map(str, [config, *flags])],
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def train(self, ranks, config, *flags, **settings):
        steps = self.sbp(ranks, "train", config, "--metrics=-", *flags, **settings)
        return [step[key] for step in steps for key in ("loss", "grad_norm")]

    def save_batch(self, batch):
        safetensors.torch.save_file(
            {k: v.clone() for k, v in batch.items()}, self.folder / "batch.safetensors"
        )
        return {"batch": str(self.folder / "batch.safetensors")}

    def assert_close(self, got, expected, within=2e-5):
        torch.testing.assert_close(torch.tensor(got), torch.tensor(expected), rtol=within, atol=0)


class Families(CausalTest):
    def tiny_models(self):
        ids = torch.randint(TINY.VOCABULARY, (3, TINY.LENGTH))
        self.batch = {"input_ids": ids, "labels": ids}
        self.data = self.save_batch(self.batch)
        for number, (family, keys, *lora) in enumerate(TINY.MODELS):
            if not (lora or "is_causal" in keys or any(name in family for name in UNTRAINED)):
                yield number, {"model_type": family} | keys | CHANGED.get(family, {})

    def test_each_trains_as_in_transformers_which_loads_the_result(self):
        for number, keys in self.tiny_models():
            with self.subTest(keys):
                source, run = self.folder / f"source{number}", self.folder / f"run{number}"
                source.mkdir()
                (source / "config.json").write_text(json.dumps(keys))
                model = TINY.build(transformers.AutoConfig.from_pretrained(source))
                for tensor in model.state_dict().values():
                    tensor += 0.3 * torch.randn_like(tensor)
                model.save_pretrained(source)
                if model.config.model_type == "ministral":  # as it calls a Mistral with layer_types
                    (source / "config.json").write_text(json.dumps(keys))
                model = load(source)
                train = {"steps": 2, "optimizer": OPTIMIZER, "accumulation": 1}
                plan = {"strategy": "random", "seed": number, "mesh": 2}
                got = self.train(
                    2, source, f"--save={run}", data=self.data, train=train, parallel=plan
                )
                self.assert_close(got, take_steps(model, self.batch, 2), 1e-4)
                torch.testing.assert_close(
                    load(run).state_dict(), model.state_dict(), rtol=0, atol=2e-4
                )
                stored = [
                    set(safetensors.torch.load_file(f / "model.safetensors")) for f in (run, source)
                ]
                self.assertEqual(*stored)

    def check_saved(self, run, config, **settings):
        self.train(1, config, f"--save={run}", data=self.data, train={"steps": 1}, **settings)
        (evaluated,) = self.sbp(1, "eval", run, "--json", data=self.data)
        model = load(run)
        model.config.output_router_logits = False
        self.assert_close(evaluated["loss"], model(**self.batch, use_cache=False).loss.item())
        return model

    def test_each_starts_from_its_keys_alone(self):
        config = self.folder / "config.yaml"
        for number, keys in self.tiny_models():
            with self.subTest(keys):
                config.write_text(json.dumps({"model": keys | {"initializer_range": 0.3}}))
                self.check_saved(self.folder / f"run{number}", config)

    def test_fresh_weights_are_spread_as_in_transformers(self):
        list(self.tiny_models())
        for family in ("gpt2", "gemma2", "gpt_oss", "deepseek_v3"):
            run = self.folder / family
            train = {"steps": 1, "weights": "random", "optimizer": {"lr": 0}}
            self.train(1, GOLDEN / family, f"--save={run}", data=self.data, train=train)
            ours = load(run)
            theirs = TINY.build(ours.config).state_dict()
            for name, tensor in ours.state_dict().items():
                with self.subTest(name):
                    if theirs[name].std() == 0:
                        self.assertTrue(tensor.equal(theirs[name]))
                    elif tensor.numel() > 100:
                        self.assertAlmostEqual(
                            float(tensor.std() / theirs[name].std()), 1, delta=0.3
                        )

    def test_keys_of_the_run_hold_over_the_sources(self):
        list(self.tiny_models())
        for family, keys in {
            "gemma2": {"num_hidden_layers": 3, "rope_theta": 7, "final_logit_softcapping": None},
            "llama": {"rope_scaling": {"rope_type": "linear", "factor": 4}, "rms_norm_eps": 1},
            "qwen3_moe": {"num_experts_per_tok": 3, "num_experts": 6},
        }.items():
            with self.subTest(family):
                run = self.folder / family
                train = {"steps": 1, "optimizer": {"lr": 0}}
                self.train(
                    1, GOLDEN / family, f"--save={run}", data=self.data, train=train, model=keys
                )
                (evaluated,) = self.sbp(
                    1, "eval", GOLDEN / family, "--json", data=self.data, model=keys
                )
                loss = load(run)(**self.batch, output_router_logits=False).loss
                self.assert_close(evaluated["loss"], loss.item())


class Adapters(CausalTest):
    def check(self, source, batch, targets, auto=transformers.AutoModelForCausalLM):
        """From adapters that PEFT made, to adapters that it loads."""
        run, first = (Path(tempfile.mkdtemp(dir=self.folder)) for _ in range(2))
        config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(load(source, auto), config).eval()
        model.save_pretrained(first)
        lora = {"rank": 2, "alpha": 5, "targets": targets, "weights": str(first)}
        train = {"steps": 2, "optimizer": OPTIMIZER, "lora": lora, "accumulation": 1}
        plan = {"strategy": "random", "seed": 1, "mesh": 2}
        got = self.train(
            2, source, f"--save={run}", data=self.save_batch(batch), train=train, parallel=plan
        )
        self.assert_close(got, take_steps(model, batch, 2), 1e-4)
        self.assertFalse((run / "model.safetensors").exists())
        expected = model(**batch).loss.item()
        self.assert_close(
            peft.PeftModel.from_pretrained(load(source, auto), run)(**batch).loss.item(), expected
        )
        self.assertEqual(
            json.loads((run / "adapter_config.json").read_text())["base_model_name_or_path"],
            str(source),
        )

    def test_peft_and_sbp_train_each_others_adapters_alike(self):
        ids = torch.randint(53, (3, 9))
        for family, targets in [
            ("llama", "all-linear"),
            ("llama", ["layers.1.self_attn.q_proj", "down_proj", "lm_head"]),
            ("gpt2", ["c_attn", "mlp.c_proj"]),
            ("gpt_oss", "all-linear"),
            ("mixtral", ["q_proj", "w1", "w2", "w3", "gate"]),
            ("mixtral", ["v_proj", "w2"]),
            ("qwen3_moe", ["o_proj", "gate_proj", "up_proj"]),
            ("qwen3_moe", "all-linear"),
            ("deepseek_v3", "all-linear"),
        ]:
            with self.subTest(family=family, targets=targets):
                self.check(GOLDEN / family, {"input_ids": ids, "labels": ids}, targets)

    def test_packed_projections_and_t5(self):
        ids = torch.randint(1, 11, (3, 5))
        keys = TINY.PLAIN | {"num_key_value_heads": 2, "initializer_range": 0.3}
        TINY.build(transformers.Phi3Config(**keys)).save_pretrained(self.folder / "phi3")
        self.check(self.folder / "phi3", {"input_ids": ids, "labels": ids}, "all-linear")
        t5 = ROOT / "tests/data/t5-golden/uneven"
        self.check(
            t5, {"input_ids": ids, "labels": ids}, ["q", "wo"], transformers.AutoModelForSeq2SeqLM
        )


class RealModels(CausalTest):
    def download(self, name):
        try:
            files = ["*.json", "model.safetensors", "merges.txt"]
            return Path(snapshot_download(name, allow_patterns=files, ignore_patterns=["onnx/*"]))
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            raise unittest.SkipTest(f"{name} cannot be downloaded: {error}") from error

    def batches(self, source, count, **settings):
        """As the run will read them. transformers shifts its labels itself."""
        rows = self.sbp(1, "samples", source, "--json", f"--count={2 * count}", **settings)
        ids = torch.tensor([row["input_ids"] + row["shift_labels"][-1:] for row in rows])
        return [{"input_ids": part, "labels": part} for part in ids.chunk(count)]

    def test_smollm2_goes_on_from_its_weights_resumes_and_still_speaks(self):
        source, run = self.download("HuggingFaceTB/SmolLM2-135M"), self.folder / "run"
        optimizer = {"lr": 2e-5, "weight_decay": 0.0}
        settings = {
            "data": {"text": str(ROOT / "tests/data/stored/corpus.txt")},
            "train": {"steps": 4, "global_batch": 2, "sequence_length": 48, "optimizer": optimizer},
        }
        got = self.train(2, source, f"--save={run}", "--stop-after=2", **settings)
        got += self.train(3, source, f"--save={run}", f"--resume={run}", **settings)
        model = load(source)
        adam = torch.optim.AdamW(model.parameters(), **optimizer)
        for loss, batch in zip(got[::2], self.batches(source, 4, **settings), strict=True):
            expected = model(**batch).loss
            self.assertAlmostEqual(loss, expected.item(), delta=1e-4)
            expected.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            adam.step()
            adam.zero_grad()
        tokenizer = transformers.AutoTokenizer.from_pretrained(run)
        prompt = tokenizer("The Eiffel Tower is in the city of", return_tensors="pt")
        self.assertIn("Paris", tokenizer.decode(load(run).generate(**prompt, max_new_tokens=4)[0]))
        shutil.rmtree(run)

    def test_gpt2_is_read_as_the_hub_has_it(self):
        source = self.download("distilbert/distilgpt2")
        ids = transformers.AutoTokenizer.from_pretrained(source)(
            ["A stitch in time saves nine."], return_tensors="pt"
        ).input_ids
        batch = {"input_ids": ids, "labels": ids}
        (evaluated,) = self.sbp(1, "eval", source, "--json", data=self.save_batch(batch))
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        self.assert_close(evaluated["loss"], model(**batch).loss.item())


if __name__ == "__main__":
    unittest.main()
