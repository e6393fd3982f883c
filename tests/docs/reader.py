"""Follows a page's examples in order, as someone would at a terminal."""

import doctest
import os
import re
import runpy
import shlex
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

from typer.testing import CliRunner

from distgpu.cli import app
from tests.docs.pages import ROOT


class Reader:
    def __init__(self):
        self.names = {}

    def follow(self, example):
        """The example's language is the name of a method below."""
        getattr(self, example.language)(example)

    def python(self, example):
        """Code shares its names with the page's earlier code. A named file is only saved."""
        if not save_if_named(example):
            # Numba and Triton read a function's source, so it needs a file.
            file = Path(re.sub(r"\W", "_", example.place) + ".py").absolute()
            file.write_text(example.text)
            self.names = runpy.run_path(str(file), self.names, "__main__")

    def yaml(self, example):
        name = save_if_named(example)
        assert name, "start a workflow with a comment that names its file"
        self.sh(example._replace(text=f"distgpu run {name}"))

    def sh(self, example):
        for line in example.text.splitlines():
            status, output = run_command(line)
            assert status == 0, output

    def console(self, example):
        """One command, and what it prints in the folder /data. Three dots stand for any text."""
        command, expected = example.text.removeprefix("$ ").split("\n", 1)
        output = run_command(command)[1].replace(str(Path.cwd()), "/data")
        assert doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS), output


def save_if_named(example):
    if named := re.match(r"# (\w+\.\w+)\n", example.text):
        Path(named[1]).write_text(example.text)
        return named[1]
    return None


def run_command(line):
    """distgpu's own commands run in this process, which saves two seconds of imports for each."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "distgpu":
        if ">" in arguments:
            del arguments[arguments.index(">") :]
        # The command takes the process for its own, and changes these.
        with (
            mock.patch("signal.signal"),
            mock.patch("logging.disable"),
            mock.patch("gc.freeze"),
            mock.patch.dict(os.environ),
            warnings.catch_warnings(),
        ):
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return result.exit_code, result.output
    if program == "python":
        line = shlex.join([sys.executable, *arguments])
    environment = os.environ | {"HOME": str(Path.cwd()), "PYTHONPATH": str(ROOT)}
    finished = subprocess.run(line, shell=True, capture_output=True, text=True, env=environment)
    return finished.returncode, finished.stdout + finished.stderr
