"""`python -m distgpu`."""

from distgpu.cli import app

if __name__ == "__main__":
    app(prog_name="distgpu")
