import json
import subprocess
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


class Jax(unittest.TestCase):
    def test_each_device_gets_the_slice_that_the_plan_names_or_there_is_a_warning(self):
        warnings.simplefilter("ignore", sbp.PlanWarning)
        by_hand = [{"mesh": "4x2", "strategy": s} for s in ("auto", "megatron", "fsdp")]
        drawn = [
            {"mesh": m, "strategy": "random", "seed": s}
            for m in ("8", "2x4", "2x2x2")
            for s in range(3)
        ]
        placed, refused = set(), 0
        for parallel in by_hand + drawn:
            plan = sbp.plan(MT5, SMALL | {"parallel": parallel})
            done = subprocess.run(
                ["sbp", "export", "-", "--to", "jax"],
                input=json.dumps(plan.data),
                text=True,
                capture_output=True,
                check=True,
            )
            code = {}
            exec(done.stdout, code)
            devices = jax.devices("cpu")
            mesh = Mesh(numpy.reshape(devices, code["MESH_SHAPE"]), code["AXIS_NAMES"])
            self.assertEqual(code["PARAMETERS"].keys(), plan.parameters.keys())
            for name, spec in (code["PARAMETERS"] | code["INPUTS"]).items():
                entry = plan.parameters.get(name) or plan.data["tensors"][name]
                shape, layout = entry["shape"], entry["layout"]
                whole = numpy.arange(numpy.prod(shape, dtype=int)).reshape(shape)
                is_warned = f"({','.join(map(str, shape))}) as {layout}:" in done.stderr
                try:
                    array = jax.device_put(whole, NamedSharding(mesh, spec))
                except ValueError:
                    self.assertTrue(is_warned, name)
                    refused += 1
                    continue
                self.assertFalse(is_warned, name)
                slices = sbp.reshard(shape, plan.mesh, layout, layout)["shards"]["from"]
                self.assertEqual(len(array.addressable_shards), 8)
                for shard in array.addressable_shards:
                    own = tuple(slice(*ends) for ends in slices[devices.index(shard.device)])
                    numpy.testing.assert_array_equal(shard.data, whole[own])
                placed.add(layout)
        self.assertGreater(len(placed), 30)
        self.assertGreater(refused, 0)
