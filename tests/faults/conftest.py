"""A cluster that is repaired for each test, and the means to set traps on it."""

from itertools import count

import dask.config
import pytest
from distributed import Client

from distgpu.runtime import keeper, progress
from tests.faults import traps
from tests.faults.fleet import Fleet
from tests.faults.jobs import SETTINGS, Events, X
from tests.oracles import store


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setattr(keeper, "FIRST_PAUSE", 0.0001)
    # A client that is closed out of turn leaves its name as the default scheduler.
    with dask.config.set(SETTINGS, scheduler=None):
        yield
    traps.undo()


@pytest.fixture(scope="package")
def shared_fleet():
    with Fleet() as fleet:
        yield fleet


@pytest.fixture
def workers():
    """How many a test starts with. A parameter of this name overrides it."""
    return 3


@pytest.fixture
def fleet(shared_fleet, workers):
    shared_fleet.resize(workers)
    yield shared_fleet
    shared_fleet.thaw()
    shared_fleet.bury()
    shared_fleet.client.run(traps.undo)


@pytest.fixture
def client(fleet):
    with Client(fleet.address) as client:
        yield client


@pytest.fixture
def new_trap(tmp_path):
    made, numbers = [], count()

    def make(*args, **options):
        (folder := tmp_path / f"trap-{next(numbers)}").mkdir()
        made.append(traps.Trap(folder, *args, **options))
        return made[-1]

    yield make
    for trap in made:
        trap.release()


@pytest.fixture
def set_trap(fleet, new_trap):
    """Sets a trap on the workers that there are now."""

    def set_trap(*args, **options):
        trap = new_trap(*args, **options)
        fleet.client.run(trap.set)
        return trap

    return set_trap


@pytest.fixture
def events():
    events = Events()
    with progress.listening(events.append):
        yield events


@pytest.fixture(scope="package")
def path(tmp_path_factory):
    return store(tmp_path_factory.mktemp("rows") / "x", X)
