"""Each test runs in a new process: thread pools and the disk cache belong to the process."""

import os
import subprocess
import sys
import textwrap

import pytest

KERNELS = """
import numba, numpy as np
from ravine import jit

@jit.Threaded
def mark(out):
    for i in numba.prange(out.size):
        out[i] = numba.get_thread_id() + 1

@jit.Threaded
def double(x):
    for i in numba.prange(x.size):
        x[i] *= 2

def threads_used(threads):
    out = np.zeros(64)
    mark(threads, out)
    assert out.all()
    return len(set(out))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "kernels.py").write_text(KERNELS)
    return folder


def run(folder, script, **environment):
    environment = os.environ | {"NUMBA_NUM_THREADS": "3"} | environment
    command = [sys.executable, "-B", "-c", textwrap.dedent(script)]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_launch_leaves_the_process_as_it_was(folder):
    script = """
        import multiprocessing, numba, numpy as np, torch
        from kernels import double, threads_used

        torch.set_num_threads(1)
        double(2, np.ones(8))
        assert multiprocessing.get_start_method(allow_none=True) is None
        print([threads_used(n) for n in (1, 2, 3, 99)], torch.get_num_threads())
        assert numba.get_num_threads() == 3
    """
    assert run(folder, script) == "[1, 2, 3, 3] 1"


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_python_threads_and_forked_children_can_launch(folder, layer):
    script = """
        import concurrent.futures, os, numpy as np
        from kernels import double

        def work(_):
            x = np.ones(50_000)
            for _ in range(100):
                double(2, x)
            return (x == 2.0**100).all()

        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            assert all(pool.map(work, range(4)))
        assert work(0)
        if hasattr(os, "fork"):
            if os.fork() == 0:
                os._exit(0 if work(0) else 1)
            assert os.wait()[1] == 0
        print("done")
    """
    assert run(folder, script, NUMBA_THREADING_LAYER=layer) == "done"


def test_a_change_in_a_used_file_recompiles(tmp_path):
    (tmp_path / "outer.py").write_text(
        "import inner\nfrom ravine import jit\n"
        "def call():\n    return inner.answer()\n"
        "call = jit.kernel(call, uses=[inner])\n"
    )
    script = "from outer import call; print(call(), len(call.stats.cache_hits))"
    inner = "import numba\n@numba.njit\ndef answer():\n    return {}\n"
    for answer, expected in [(1, "1 0"), (1, "1 1"), (2, "2 0")]:
        (tmp_path / "inner.py").write_text(inner.format(answer))
        assert run(tmp_path, script) == expected


def test_a_read_only_install_compiles_without_a_cache(folder):
    script = """
        import tempfile

        def refuse(*args, **kwargs):  # permissions would not stop root
            raise PermissionError

        tempfile.TemporaryFile = refuse
        from kernels import double, np
        x = np.ones(2)
        double(1, x)
        print(x, double.serial.stats.cache_path)
    """
    assert run(folder, script) == "[2. 2.] None"
