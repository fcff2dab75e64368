import json
import re
import subprocess
import sys
import unittest
import warnings
from pathlib import Path

import jax
import numpy
import sbp
from jax.sharding import Mesh, NamedSharding

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
MT5 = Path(__file__).resolve().parents[2] / "configs/mt5_2x4.yaml"
SMALL = {
    "model": dict(
        vocab_size=100, d_model=16, d_kv=4, d_ff=24, num_heads=8, num_layers=1, num_decoder_layers=1
    )
}
SMALL["train"] = {"global_batch": 16, "accumulation": 2, "sequence_length": 8, "target_length": 8}


def export(plan):
    """The module's names, and a function that puts a parameter on devices as its comment says."""
    done = subprocess.run(
        ["sbp", "export", "-", "--to", "jax"],
        input=json.dumps(plan.data),
        text=True,
        capture_output=True,
        check=True,
    )
    code = {"jax": jax, "numpy": numpy, "Mesh": Mesh, "NamedSharding": NamedSharding}
    exec(done.stdout, code)
    make_mesh, place = re.findall("^#     (.*)", done.stdout, re.MULTILINE)

    def put(name, weight, spec):
        own = code | {"name": name, "weight": weight, "PARAMETERS": {name: spec}}
        exec(make_mesh, own)
        return eval(place, own)

    return code, put, done.stderr


class Jax(unittest.TestCase):
    def setUp(self):
        warnings.simplefilter("ignore", sbp.PlanWarning)

    def test_each_device_gets_the_plans_slice_unless_jax_would_refuse_it(self):
        by_hand = [{"mesh": "4x2", "strategy": s} for s in ("auto", "megatron", "fsdp")]
        drawn = [
            {"mesh": m, "strategy": "random", "seed": s}
            for m in ("8", "2x4", "2x2x2")
            for s in range(3)
        ]
        placed, refused = set(), 0
        for parallel in by_hand + drawn:
            plan = sbp.plan(MT5, SMALL | {"parallel": parallel})
            code, put, said = export(plan)
            devices = jax.devices("cpu")
            self.assertEqual(code["PARAMETERS"].keys(), plan.parameters.keys())
            for name, spec in (code["PARAMETERS"] | code["INPUTS"]).items():
                entry = plan.parameters.get(name) or plan.data["tensors"][name]
                shape, layout = entry["shape"], entry["layout"]
                whole = numpy.arange(numpy.prod(shape, dtype=int)).reshape(shape)
                array = put(name, whole, spec)
                if f"({','.join(map(str, shape))}) as {layout}:" in said:
                    slices = sbp.reshard(shape, plan.mesh, layout, layout)["shards"]["from"]
                    sizes = {tuple(end - start for start, end in own) for own in slices}
                    self.assertGreater(len(sizes), 1, name)
                    refused += 1
                    continue
                slices = sbp.reshard(shape, plan.mesh, layout, layout)["shards"]["from"]
                self.assertEqual(len(array.addressable_shards), 8)
                for shard in array.addressable_shards:
                    own = tuple(slice(*ends) for ends in slices[devices.index(shard.device)])
                    numpy.testing.assert_array_equal(shard.data, whole[own])
                placed.add(layout)
        self.assertGreater(len(placed), 30)
        self.assertGreater(refused, 0)

    def test_a_stages_parameters_lie_on_its_devices(self):
        plan = sbp.plan(MT5, SMALL | {"parallel": {"mesh": "2x2", "strategy": "data"}})
        code, put, _ = export(plan)
        array = put("lm_head.weight", numpy.zeros((100, 16)), code["PARAMETERS"]["lm_head.weight"])
        self.assertEqual(array.devices(), set(jax.devices()[4:]))

    def test_a_device_gets_whole_heads_of_gpt2(self):
        model = {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 1}
        parallel = {"mesh": "4x2", "strategy": "megatron", "zero": 0}
        code, put, _ = export(
            sbp.plan({"model": model, "cluster.device": "h100", "parallel": parallel})
        )
        name = "transformer.h.0.attn.c_attn.weight"
        weight = numpy.arange(32 * 96).reshape(32, 96)
        shape, spec = code["BY_HEADS"][name]
        for shard in put(name, weight.reshape(shape), spec).addressable_shards:
            half = jax.devices().index(shard.device) % 2
            own = [numpy.hsplit(part, 2)[half] for part in numpy.hsplit(weight, 3)]
            numpy.testing.assert_array_equal(shard.data.reshape(32, -1), numpy.hstack(own))
        for shard in put(name, weight, code["PARAMETERS"][name]).addressable_shards:
            self.assertEqual(shard.data.shape, (16, 96))


class Diagnosis(unittest.TestCase):
    def test_its_fixes_run(self):
        program = Path(__file__).parent / "diagnosis/jax_cases.py"
        done = subprocess.run([sys.executable, program], capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr[-6000:])
