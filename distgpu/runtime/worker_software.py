"""What the current cluster's workers have installed, for a run's record."""

from concurrent.futures import CancelledError
from contextlib import suppress

from distgpu.runtime.inputs import current_client
from distgpu.runtime.software import installed
from distgpu.runtime.watch import Watch

PATIENCE_SECONDS = 10


def installed_on_workers() -> list[dict[str, str]]:
    """Each distinct set of versions. There are none if the cluster does not answer in time."""
    if client := current_client():
        with suppress(OSError, CancelledError), Watch(client) as watch:
            call = watch.start(lambda: client.run(installed, on_error="ignore"))
            replies = call.result(PATIENCE_SECONDS).values()
            return list({str(versions): versions for versions in replies}.values())
    return []
