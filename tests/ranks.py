"""Run a function on real gloo ranks, each a new process, joined over the loopback interface."""

import datetime
import inspect
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).parent.parent


def run_on_ranks(function, *arguments, ranks=2, timeout=600):
    """Each rank's result of `function(*arguments)`, which must be at the top level of its file.

    A rank takes seconds to start, so do all of a test file's work in one call, from a fixture of
    module scope. Arguments and results are pickled. If a rank fails, its output is raised.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save((inspect.getfile(function), function.__name__, arguments), folder / "call")
        processes = [_start(folder, rank, ranks) for rank in range(ranks)]
        try:
            _wait(processes, folder, time.monotonic() + timeout)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(ranks)]


def _start(folder, rank, ranks):
    environment = os.environ | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, "-m", "tests.ranks", folder]
    with (folder / f"{rank}.log").open("w") as log:
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)


def _wait(processes, folder, deadline):
    while True:
        statuses = [process.poll() for process in processes]
        if all(status == 0 for status in statuses):
            return
        if any(statuses) or time.monotonic() > deadline:
            logs = "\n".join(path.read_text() for path in sorted(folder.glob("*.log")))
            raise RuntimeError(f"the ranks' exit statuses are {statuses}:\n{logs}")
        time.sleep(0.05)


def _be_a_rank(folder):
    file, name, arguments = torch.load(folder / "call", weights_only=False)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    function = runpy.run_path(file)[name]
    meeting, patience = (folder / "meeting").as_uri(), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", meeting, patience, ranks, rank)
    torch.save(function(*arguments), folder / f"{rank}.result")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]))
