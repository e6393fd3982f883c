"""What a new process pays before it is warm: python -m benchmarks.startup"""

import os
import subprocess
import sys
import tempfile

from benchmarks.measure import best_time
from benchmarks.tables import header, row

# The rows come from the host, so that making them compiles nothing that the fit could reuse.
FIT_TWICE = """
import time, cupy, numpy
from benchmarks.benchdata import embeddings
X = cupy.asarray(embeddings(numpy, 1_000_000, 128))
start = time.perf_counter()
from distgpu import KMeans
print(time.perf_counter() - start)
for _ in range(2):
    start = time.perf_counter()
    KMeans(1024, max_iter=20).fit(X)
    cupy.cuda.runtime.deviceSynchronize()
    print(time.perf_counter() - start)
"""


def main() -> None:
    header("Kernel caches", "Import", "First fit", "Second fit")
    with tempfile.TemporaryDirectory() as folder:
        caches = ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
        environment = os.environ | {name: f"{folder}/{name}" for name in caches}
        for state in ("empty", "filled"):
            output = subprocess.check_output([sys.executable, "-c", FIT_TWICE], env=environment)
            row(state, *(f"{float(seconds):.2f} s" for seconds in output.split()))
    command = [sys.executable, "-m", "distgpu", "--help"]
    header("Command", "Time")
    row("distgpu --help", f"{best_time(lambda: subprocess.check_output(command), 5)[0]:.2f} s")


if __name__ == "__main__":
    main()
