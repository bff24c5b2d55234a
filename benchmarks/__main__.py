"""Print every figure beside its peer's: python -m benchmarks [NAME ...] [--data DIR]."""

import argparse
import importlib
import pkgutil
from pathlib import Path

import benchmarks

names = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if not m.name.startswith("_")]
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}")
parser.add_argument("--data", type=Path, help="the folder of public data sets")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(names):
    parser.error(f"no benchmark named {', '.join(sorted(unknown))}")

for name in arguments.names or names:
    print(f"\n# {name}", flush=True)
    try:
        for result in importlib.import_module(f"benchmarks.{name}").run(arguments.data):
            print(result, flush=True)
    except (FileNotFoundError, ModuleNotFoundError) as missing:
        print(f"skipped: {missing}")
