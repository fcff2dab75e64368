import atexit
import contextlib
import json
import os
import re
import struct
import subprocess
import tempfile
import time
import unittest
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("SBP_BIN", ROOT / "build/bin"))
MT5 = ROOT / "configs/mt5_2x4.yaml"
GOLDEN = ROOT / "tests/data/t5-golden"
RUN = ROOT / "tests/data/stored/run.yaml"
HANG_S = 600  # no test measures time; this only ends one that hangs
# Whether these lines appear depends on the speed of the machine.
PROGRESS = re.compile(r"^sbp: (building the |estimating |solving |trying \d).*\n", re.MULTILINE)


# These tests are for the CPU or the stand-in, also on a machine with GPUs.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("SBP_GPU_MODULE", None)
# Threads that spin make training ten times slower when tests share cores.
os.environ.update(OMP_WAIT_POLICY="passive")
# Open MPI would probe for networks at each start, and wait 2 s after each failure.
os.environ.update(OMPI_MCA_pml="ob1", OMPI_MCA_odls_base_sigkill_timeout="0")
# Jobs that start while another ends would race for one folder of Open MPI's.
SESSIONS = tempfile.TemporaryDirectory(prefix="sbp-mpi-")
os.chmod(SESSIONS.name, 0o1777)
os.environ.update(OMPI_MCA_orte_tmpdir_base=SESSIONS.name)
atexit.register(SESSIONS.cleanup)


def wait_until(has_happened, what):
    deadline = time.monotonic() + HANG_S
    while not has_happened():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain until {what}")
        time.sleep(0.01)


def ranks_of(launcher):
    """Their process ids, by rank."""
    found = {}
    for child in Path(f"/proc/{launcher.pid}/task").glob("*/children"):
        for pid in child.read_text().split():
            for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                if entry.startswith(b"OMPI_COMM_WORLD_RANK="):
                    found[int(entry.partition(b"=")[2])] = int(pid)
    return found


def read_tensors(path):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    header.pop("__metadata__", None)
    body = data[8 + length :]
    return {n: (t["dtype"], t["shape"], body[slice(*t["data_offsets"])]) for n, t in header.items()}


def write_tensors(path, tensors):
    header, body = {}, b""
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [len(body), len(body) + len(data)],
        }
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


@contextlib.contextmanager
def edited_state(path):
    """A training.json, which gets its checksum again."""
    state = json.loads(path.read_text())
    del state["crc"]
    yield state
    members = json.dumps(state)[:-1]
    path.write_text(f'{members},\n  "crc": "{zlib.crc32(members.encode()):08x}"\n}}\n')


def keep_for_fuzzing(paths):
    """What the tests give to the command is where scripts/fuzz.sh starts from."""
    kept = BIN.parent / "tests/inputs"
    for path in paths:
        if os.path.isfile(path) and os.access(path, os.R_OK) and path.stat().st_size < 1 << 16:
            data = path.read_bytes()
            kept.mkdir(parents=True, exist_ok=True)
            (kept / f"{zlib.crc32(data):08x}{path.suffix}").write_bytes(data)


class CommandTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory(prefix="sbp test é ")
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def run_program(self, program, *args, status=0, ranks=None, **options):
        launcher = [ROOT / "scripts/mpirun.sh", "-n", str(ranks)] if ranks else []
        options.setdefault("input", "")
        keep_for_fuzzing(self.folder / arg for arg in args if len(str(arg)) < 200)
        done = subprocess.run(
            [*launcher, BIN / program, *args],
            capture_output=True,
            text=True,
            cwd=self.folder,
            timeout=HANG_S,
            check=False,
            **options,
        )
        if status is not None:
            self.assertEqual(done.returncode, status, done.stderr)
        done.stderr = PROGRESS.sub("", done.stderr)
        return done

    def sbp(self, *args, **options):
        return self.run_program("sbp", *args, **options)

    def json(self, *args, **options):
        return json.loads(self.sbp(*args, "--json", **options).stdout)

    def stand_in(self, **more):
        if "SBP_STAND_IN" not in os.environ:
            self.skipTest("CUDA and NCCL were not found")
        return {**os.environ, "SBP_GPU_MODULE": os.environ["SBP_STAND_IN"], **more}

    def public_data(self, path):
        if "SBP_TEST_DATA" not in os.environ:
            self.skipTest("SBP_TEST_DATA is not set")
        return Path(os.environ["SBP_TEST_DATA"]).resolve() / path
