"""A few runs of the script that kills workers at random."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_short_soak():
    command = [sys.executable, "scripts/soak", "--runs", "3", "--seed", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = dict(line.split(": ") for line in done.stdout.splitlines())
    assert int(counts["kills"]) >= int(counts["runs"]) == 3
    assert counts["hangs"] == counts["differing results"] == "0"
