"""sbp reshard and sbp calibrate, as users start them."""

import math
import os

from tests.support.command import BIN, HANG_S, ROOT, CommandTest

TINY = ROOT / "configs/t5_tiny.yaml"


def flags(shape, mesh, source, target, *more):
    return ["reshard", "--shape", shape, "--mesh", mesh, "--from", source, "--to", target, *more]


class Reshard(CommandTest):
    def test_shows_the_route_and_each_ranks_slices(self):
        route = self.json(*flags("3,4,5", "2", "S0", "S1"))
        self.assertEqual([step["collective"] for step in route["steps"]], ["all_to_all"])
        self.assertEqual(route["seconds"], route["steps"][0]["seconds"])
        self.assertEqual(route["peak_bytes"], 2 * 4 * 5 * 4)
        self.assertEqual(route["shards"]["from"][1], [[2, 3], [0, 4], [0, 5]])
        self.assertEqual(route["shards"]["to"][1], [[0, 3], [2, 4], [0, 5]])
        self.assertNotIn("verified", route)
        self.assertIn("[0:3, 2:4, 0:5]", self.sbp(*flags("3,4,5", "2", "S0", "S1")).stdout)

    def test_collectives_span_several_axes(self):
        route = self.json(*flags("64,64", "2x2x2", "P,P,P", "B,B,B"))
        self.assertEqual([step["axes"] for step in route["steps"]], [[0, 1, 2]])

    def test_contiguous_pieces_need_no_buffers(self):
        self.assertEqual(
            self.json(*flags("64,64", "1", "B", "S0", "--to-mesh=8"))["buffer_bytes"], 0
        )

    def test_an_open_cluster_is_whole_nodes(self):
        args = flags("64", "2", "S0", "B", "--ranks=0,10", "--set=cluster.device=h100")
        self.assertIn("on 2 nodes of 8 h100", self.sbp(*args).stdout)

    def test_takes_eight_axes_and_many_ranks(self):
        layouts = "S0,S1,P,B,S2,S0,P,S1", "S2,B,S0,S1,S1,P,B,S0"
        route = self.json(*flags("64,64,64", "2x2x2x2x2x2x2x2", *layouts))
        self.assertEqual(len(route["shards"]["to"]), 256)

    def test_runs_between_placements_on_both_transports(self):
        moved = "--to-mesh", "3", "--to-ranks", "4,0,3", "--dtype", "bf16", "--run"
        for transport in ("mpi", "nccl"):
            route = self.json(
                *flags("101,37", "2x2", "P,S0", "S1", *moved, "--transport", transport),
                ranks=5,
                env=self.stand_in() if transport == "nccl" else None,
            )
            self.assertIs(route["verified"], True)
            self.assertGreater(route["measured_seconds"], 0)
            self.assertEqual(route["shards"]["to"][4], [[0, 101], [0, 13]])
            self.assertIsNone(route["shards"]["to"][1])

    def test_bad_input_names_the_cause(self):
        for args, words in [
            (flags("4,4", "2x2", "S0", "B,B"), "mesh 2x2 is 2-D"),
            (flags("4,4", "2", "S2", "B"), "from"),
            (flags("4,4", "2", "S0", "P(max)"), "no route"),
            (flags("4,4", "2", "S0", "B", "--dtype", "fp8"), "bf16"),
            (flags("4,4", "2", "S0", "B", "--ranks", "1,1"), "listed twice"),
            (flags("4,4", "2", "S0", "B", "--to-ranks", "0-2"), "2 ranks"),
            (flags("4,4", "2", "S0", "B", "--run"), "mpirun -n 2"),
            (flags("4,4", "1", "S0", "B", "--run", "--transport", "gloo"), "mpi or nccl"),
            (["reshard", "--shape", "4"], "--mesh is missing"),
        ]:
            with self.subTest(args):
                self.assertIn(words, self.sbp(*args, status=2).stderr)

    def test_nccl_without_a_gpu_is_one_clear_error(self):
        args = flags("4,4", "2", "S0", "B", "--run", "--transport", "nccl")
        built = (BIN / "libsbp_gpu.so").exists()
        hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        error = self.sbp(*args, status=2, ranks=2, env=hidden).stderr
        self.assertEqual(error.count("no GPU can be used" if built else "does not load"), 1)
        absent = {**os.environ, "SBP_GPU_MODULE": str(self.folder / "absent.so")}
        self.assertIn("does not load", self.sbp(*args, status=2, env=absent).stderr)


class Calibrate(CommandTest):
    def check_cluster(self, *more, **options):
        self.sbp("calibrate", "-o", "cluster.yaml", *more, ranks=2, **options)
        cluster = "--set", "cluster.from=cluster.yaml"
        plan = self.json("plan", TINY, *cluster)
        self.assertEqual(math.prod(plan["mesh"]) * plan["stages"], 2)
        route = self.json(*flags("2048,2048", "2", "P", "B", *cluster))
        nodes = flags("8", "4", "P", "B", *cluster, "--set=cluster.nodes=2")
        self.assertIn("need cluster.network", self.sbp(*nodes, status=2).stderr)
        self.assertTrue(1e-4 < route["seconds"] < HANG_S)  # it was measured in less
        return (self.folder / "cluster.yaml").read_text()

    def test_writes_a_cluster_that_plans(self):
        self.assertNotIn("half_flops", self.check_cluster())
        fsdp = "--set=cluster.from=cluster.yaml", "--set=parallel={mesh: 2, strategy: fsdp}"
        self.assertEqual(self.json("plan", TINY, *fsdp)["hidden_seconds"], 0)

    def test_measures_half_precision_on_gpus(self):
        self.assertIn("half_flops", self.check_cluster("--transport", "nccl", env=self.stand_in()))

    def test_a_path_that_cannot_be_written_is_an_error(self):
        error = self.sbp("calibrate", "-o", "absent/cluster.yaml", status=2).stderr
        self.assertIn("cannot write absent/cluster.yaml", error)
