"""Public models, as modules."""

from unittest import mock

import zoo
from checks import AUTO, STRIDE, OnRanks, drawn

SLOW_DEVICE = {"software.kernel_factor": 100, "software.link_factor": 0.01}  # so that auto splits


class Families(OnRanks):
    def test_each_gives_the_unsharded_loss_and_gradients(self):
        for index, make in enumerate(zoo.MODELS.values()):
            self.check(*zoo.tiny(make), [AUTO, *drawn(index)], **SLOW_DEVICE)

    def test_so_do_models_that_stray_further(self):
        for index, make in list(enumerate(zoo.OTHERS.values()))[::STRIDE]:
            self.check(*zoo.tiny(make, samples=6), drawn(index))

    @mock.patch("sbp.torch._run.reshard.prefers_all_to_all", lambda _: False)  # as with NCCL
    def test_so_do_shards_that_are_uneven_or_empty(self):
        for index, name in enumerate(["gemma3", "mixtral", "llava"]):
            self.check(*zoo.tiny(zoo.MODELS[name], samples=3), drawn(2 * index))
        labels = {"given_masked_fill": "B,S1"}  # which are computed, and one column wide
        self.check(*zoo.tiny(zoo.MODELS["vit"]), [AUTO | {"pins": labels}])

    def test_so_do_the_baselines(self):
        llama = zoo.tiny(zoo.llama)
        ways = [{"zero": zero, "tp": 2} for zero in (0, 1, 2)]
        ways += [{"strategy": "fsdp", "mesh": 4, "recompute": "full"}, {"cp": 2, "tp": 1}]
        ways += [{"tp": 2, "sequence_parallel": True, "zero": 3, "recompute": "selective"}]
        self.check(*llama, [way | {"stages": 1} for way in ways])
        experts = [{"ep": 4, "tp": 1, "stages": 1}, {"ep": 2, "tp": 2, "recompute": "full"}]
        self.check(*zoo.tiny(zoo.MODELS["mixtral"]), experts)

    def test_so_do_two_stages(self):
        stages = [{"mesh": 2, "stages": 2}, {"mesh": 2, "stages": 2, "strategy": "random"}]
        for name, parallel in ("gemma3", stages[0]), ("dit", stages[1]):
            self.check(*zoo.tiny(zoo.MODELS[name]), [parallel])
