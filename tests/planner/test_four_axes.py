"""sbp plan on the largest mesh, where the solver has to drop choices."""

from tests.support.command import MT5, CommandTest


class FourAxes(CommandTest):
    def test_four_axes_are_planned_to_within_a_thousandth(self):
        plan = self.json(
            "plan",
            MT5,
            "--set=parallel.mesh=2x2x2x2",
            "--set=cluster.nodes=4",
            "--set=model={num_layers: 2, num_decoder_layers: 1}",
            "--set=train.global_batch=32",
        )
        self.assertLessEqual(plan["objective"], plan["lower_bound"] * 1.001)
