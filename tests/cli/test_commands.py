import json
import logging
import os
import signal
import subprocess
import sys
import warnings

import pytest

from ravine import cli, text
from ravine.compare import PROBLEMS
from tests.text.conftest import sentences


@pytest.fixture
def ravine(monkeypatch, capsys, tmp_path):
    """Run the command line here. Gives its output, or its exit status or message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(logging.getLogger("ravine"), "handlers", [])

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["ravine", *line.split(), *more])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output = capsys.readouterr().out
        return stop.value.code or output

    return run


def test_text_commands(ravine, tmp_path):
    (tmp_path / "a.txt").write_text(sentences(100))
    assert ravine("text train a.txt --out m --steps 30 --size 16") == ""
    model = text.load("m")
    sample = ravine("text sample m --length 40 --seed 1 --prompt", "In R")
    assert sample == model.sample("In R", 40, seed=1) + "\n"
    assert len(ravine("text sample m --line -n 7").splitlines()) == 7
    assert (
        json.loads(ravine("text score m a.txt --window 9 --json"))
        == model.score_file("a.txt", 9).as_dict()
    )
    assert len(ravine("text score m a.txt --lines").splitlines()) == 101
    assert json.loads(ravine("text next m In --json")) == dict(model.next("In"))
    assert "Kneser-Ney" in ravine("text probe m")
    assert ravine("text train a.txt --out m").startswith("ravine: m already holds a model")
    assert ravine("text sample nowhere") == "ravine: nowhere holds no model: it has no model.json"


def test_compare_runs_a_users_file_and_a_table(ravine, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\nprint('chatter')\ndef build():\n    x = torch.randn(30, 3)\n"
        "    return torch.nn.Linear(3, 1), torch.nn.MSELoss(), (x, x.sum(1, keepdim=True))\n"
    )
    found = json.loads(ravine("compare mine.py:build --optimizers lm --seconds 0.3 --json"))
    assert found["results"][0]["loss"] < 1e-6

    (tmp_path / "t.csv").write_text("a,b\n" + "".join(f"{i},{i * i}.5\n" for i in range(50)))
    assert "Use adam" in ravine(
        "compare t.csv --target b --optimizers adam --seconds 1 --out r.html"
    )
    assert (tmp_path / "r.html").exists()
    assert "--target" in ravine("compare t.csv") and "cannot write" in ravine(
        "compare t.csv --out t.csv"
    )
    assert all(
        name in ravine("compare --help").replace("\n", "").replace(" ", "") for name in PROBLEMS
    )


def test_help_loads_no_heavy_library():
    code = "import sys, ravine.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numba", "numpy", "pandas", "matplotlib"} & set(loaded)


def test_ctrl_c_saves_and_samples_are_utf8_in_any_locale(tmp_path):
    (tmp_path / "zh.txt").write_text("天下大势，分久必合。\n" * 200, encoding="utf-8")
    command = [sys.executable, "-m", "ravine", "text"]
    arguments = ["train", "zh.txt", "--out", "m", "--steps", "1000000", "--size", "16"]
    with subprocess.Popen(command + arguments, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        while not (tmp_path / "m" / "weights.safetensors").exists():
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.1)
        process.send_signal(signal.SIGINT)
        message = process.communicate()[1].decode()
    assert process.returncode == 130 and "--resume" in message and "Traceback" not in message

    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    sample = subprocess.check_output([*command, "sample", "m"], cwd=tmp_path, env=environment)
    assert set(sample.decode("utf-8")) == set("天下大势，分久必合。\n")
