"""Where the benchmarks keep their rows: on the GPU if there is one."""

from importlib import import_module

from distgpu.backend.select import count_gpus

ON_GPU = count_gpus() > 0
xp = import_module("cupy" if ON_GPU else "numpy")


def synchronise() -> None:
    if ON_GPU:
        xp.cuda.runtime.deviceSynchronize()


def free_memory() -> None:
    if ON_GPU:
        xp.get_default_memory_pool().free_all_blocks()
