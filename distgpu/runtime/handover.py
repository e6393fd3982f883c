"""Hand results from a job to Dask, as the values of tasks that could compute them again."""

import time
import uuid
from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

from distributed import get_worker

from distgpu.backend.protocol import pulse
from distgpu.runtime.table import Table
from distgpu.runtime.watch import Watch
from distgpu.runtime.wire import PeerLostError

_offered: dict[str, Any] = {}
"""By the key of the task that will pick them up, results that wait in this process."""


class Handover:
    """Answers a job's `offer`s in the client. Close it afterwards.

    `recipe.results_of(part)` must compute a part again, if Dask loses it.
    """

    def __init__(self, watch: Watch, recipe: Any) -> None:
        self._watch = watch
        self.futures: dict[Any, Any] = {}
        """By part."""
        with watch.sending_models():
            self._recipe = watch.client.submit(copy, recipe, pure=False)

    def pick_up(self, part: Any, key: str, worker: str) -> None:
        """Submit the task that takes an offer. It is pinned, or an idle worker would steal it."""
        task, client = partial(_results, key, part), self._watch.client
        self.futures[part] = client.submit(
            task, self._recipe, key=key, workers=[worker], priority=1
        )

    def unpin(self, key: str) -> None:
        self._watch.unpin([key])

    def task_for(self, part: Any) -> Any:
        return self.futures.get(part) or (partial(_results, "", part), self._recipe)

    def close(self) -> None:
        """Drop the futures, which an error's traceback would otherwise keep."""
        self.futures.clear()
        self._recipe = None


def offer(seconds: float, table: Table, part: Any, results: Sequence[Any]) -> None:
    """On a worker, wait until Dask has these results, which are on the host."""
    key, deadline = f"batch-{uuid.uuid4().hex}", time.monotonic() + seconds
    _offered[key] = results
    try:
        table.ask("pick_up", part, key, get_worker().address)
        while key in _offered:
            if time.monotonic() > deadline:
                raise PeerLostError(f"Dask did not take a job's results for {seconds:g} s")
            pulse.get()()
            time.sleep(0.002)
        table.ask("unpin", key)
    finally:
        _offered.pop(key, None)


def _results(key: str, part: Any, recipe: Any) -> Sequence[Any]:
    return _offered.pop(key, None) or recipe.results_of(part)
