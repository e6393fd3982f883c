"""The `distgpu` command. Each subcommand imports what it needs, so that `--help` is instant."""

from distgpu.cli import data, doctor, workflows
from distgpu.cli.root import app

__all__ = ["app", "data", "doctor", "workflows"]
