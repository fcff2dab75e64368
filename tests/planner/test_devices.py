from tests.support.small import SmallModelTest, degrees, op_seconds

NAMES = """a100-pcie a800 h100-pcie h800 h20 b300 gb200 gb300 l40s l4 a10 rtx3090 rtx4090
    rtx-pro-6000 mi300x mi325x mi355x"""
PLAIN = degrees(zero=0) | {"train.accumulation": 1}
FP8 = {"train.precision": "fp8"}


def reduction_seconds(plan):
    """Of all the traffic of activations, under tensor parallelism."""
    moves = (r for r in plan["reshards"] if r["tensor"] in plan["tensors"])
    return sum(step["seconds"] for move in moves for step in move["steps"])


class Devices(SmallModelTest):
    def test_each_preset_plans_below_its_peak(self):
        for name in NAMES.split():
            plan = self.plan(PLAIN | {"cluster.device": name})
            self.assertEqual(plan["cluster"]["device"], name)
            self.assertTrue(0.02 < plan["mfu"] < 0.9, name)

    def test_fp8_speeds_up_large_products_by_less_than_twice_and_slows_small_ones(self):
        def gain(width):
            sizes = {"model.hidden_size": width, "model.intermediate_size": 4 * width}
            half, fp8 = (self.plan(PLAIN | sizes | more) for more in ({}, FP8))
            self.assertEqual(op_seconds(half, "attention"), op_seconds(fp8, "attention"))
            heads = {
                op["seconds"] for p in (half, fp8) for op in p["ops"] if op["name"] == "lm_head"
            }
            self.assertEqual(len(heads), 1)
            return op_seconds(half, "linear") / op_seconds(fp8, "linear")

        self.assertTrue(1.3 < gain(8192) < 1.9)
        self.assertLess(gain(256), 1)

    def test_fp8_needs_a_device_that_has_it(self):
        self.assertIn(
            "use train.precision: bf16", self.refusal(FP8 | {"cluster.device": "a100-80gb"})
        )

    def test_nvl72_joins_up_to_18_nodes(self):
        def cluster(nodes, **more):
            keys = {"cluster": {"device": "gb200", "nodes": nodes, "devices_per_node": 4} | more}
            return keys | {"model.num_key_value_heads": 8} | PLAIN | {"parallel.tp": 8}

        joined, apart = self.plan(cluster(2)), self.plan(cluster(2, domain=4))
        self.assertGreater(reduction_seconds(apart), 2 * reduction_seconds(joined))
        for nodes, words in (18, "1 NVLink domain of 72"), (64, "4 NVLink domains of 64"):
            done = self.run_plan(cluster(nodes))
            self.assertIn(words, done.stdout)
            self.assertEqual(done.stderr, "")
        prime = self.run_plan(cluster(19) | {"parallel.tp": 4})
        self.assertIn("18 nodes would fill theirs", prime.stderr)
        self.assertIn("not whole nodes of 4", self.refusal(cluster(2, domain=6)))

    def test_pairwise_links_give_a_small_group_a_share_of_the_bandwidth(self):
        def seconds(device, tp):
            keys = {"cluster.device": device, "cluster.nodes": 1, "model.num_key_value_heads": 8}
            keys |= {"train.global_batch": 128 // tp, "parallel.sequence_parallel": False}
            return reduction_seconds(self.plan(keys | PLAIN | {"parallel.tp": tp}))

        self.assertLess(seconds("h100", 2), seconds("h100", 8))
        self.assertGreater(seconds("mi300x", 2), 2.5 * seconds("mi300x", 8))
