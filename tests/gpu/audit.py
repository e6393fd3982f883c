"""Compiles recorded launches for a card, with no GPU, and reports on the code.

It runs as a program of its own, since a process that interprets kernels cannot compile them.
"""

import importlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.gpu.standin import import_backend

FLOAT64 = re.compile(r"\b[a-z][\w.]*\.f64\b")
"""In PTX, of which the assembler makes no float64 instruction but from these."""


class Report(NamedTuple):
    kernel: str
    float64_instructions: list[str]
    shared_bytes: int
    extra_parameters: int


def name_of(kernel):
    return f"{kernel.source.fn.__module__}:{kernel.source.fn.__name__}"


def audit(architecture, launches):
    distinct = {repr(launch): launch for launch in ((name_of(k), *rest) for k, *rest in launches)}
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # It only takes time.
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "launches")
        exchange.write_bytes(pickle.dumps((architecture, list(distinct.values()))))
        command = [sys.executable, "-m", "tests.gpu.audit", exchange]
        subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
        return [Report(*fields) for fields in pickle.loads(exchange.read_bytes())]


def _inspect(architecture, name, kinds, constants):
    module, function = name.split(":")
    kernel = getattr(importlib.import_module(module), function)
    compiled = kernel.compile(architecture, kinds, constants)
    code = compiled.asm["ptx"]
    assert compiled.asm["cubin"]
    parameters = len(set(re.findall(rf"{function}_param_\d+", code)))
    assert not compiled.metadata.global_scratch_size
    passed = sum(kind is not None for kind in kinds)
    return name, FLOAT64.findall(code), compiled.metadata.shared, parameters - passed


if __name__ == "__main__":
    import_backend()
    exchange = Path(sys.argv[1])
    architecture, launches = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps([_inspect(architecture, *launch) for launch in launches]))
