"""A run that is killed goes on from its checkpoint, and never from another run's."""

import json
import warnings
from contextlib import nullcontext

import dask.config
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

from distgpu import UMAP
from distgpu.runtime import progress
from tests.faults import traps
from tests.faults.fleet import PATIENCE, end, eventually, spawn
from tests.faults.jobs import ROUNDS, SETTINGS, WEIGHTS, X, fit, in_background, undisturbed
from tests.faults.traps import die, work_on
from tests.oracles import assert_same_fit

ALL_ROUNDS = list(range(1, ROUNDS + 1))
PUBLISH = "distgpu.formats.stage_local.LocalStage.publish"
KEEP = "distgpu.runtime.keeper.JobKeeper.keep"


def _fit_and_die(trap, address, path, folder):
    trap.set()
    with Client(address) if address else nullcontext(), dask.config.set(SETTINGS):
        fit(path, WEIGHTS, n_init=2, checkpoint=folder)


def be_killed(*args):
    process = spawn(_fit_and_die, *args)
    process.join(PATIENCE)
    end(process)
    assert args[0].victims


# Where the run dies, at which call, and how many of its two runs' rounds are left. There is a
# snapshot before seeding, one after it, one after each round and one after each run.
DEATHS = {
    "before any snapshot": (PUBLISH, 1, 2 * ROUNDS),
    "in a round": (traps.ROUND, 5, 2 * ROUNDS - 4),
    "between runs": (traps.RUN, 2, ROUNDS),
    "in the second run": (traps.ROUND, ROUNDS + 5, ROUNDS - 4),
    "while arrays are written": (traps.WRITE, 5, 2 * ROUNDS - 3),
    "before a snapshot is put in place": (PUBLISH, 7, 2 * ROUNDS - 4),
    # The first snapshot takes one rename, and each later one three.
    "between two renames": ("pathlib.Path.rename", 1 + 3 * 5 + 2, 2 * ROUNDS - 4),
    "before the old snapshot is removed": ("pathlib.Path.rename", 1 + 3 * 5 + 3, 2 * ROUNDS - 5),
    "in the last labelling": (traps.LABELLING, 2, 0),
}


@pytest.mark.parametrize("moment", DEATHS)
def test_a_killed_run_resumes(new_trap, events, path, tmp_path, moment):
    target, call, rounds_left = DEATHS[moment]
    be_killed(new_trap(target, die, call), None, path, tmp_path / "kept")
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = fit(path, WEIGHTS, n_init=2, checkpoint=tmp_path / "kept")
    assert_same_fit(model, undisturbed(weighted=True, n_init=2))
    assert len(events.last_rounds) == rounds_left


@pytest.mark.parametrize(("first", "then"), [(3, 2), (3, 0), (0, 3)])
def test_a_run_resumes_on_other_workers(fleet, new_trap, events, path, tmp_path, first, then):
    be_killed(new_trap(KEEP, die, 7), first and fleet.address, path, tmp_path / "kept")
    fleet.resize(then or 3)
    with fleet.client.as_current() if then else nullcontext():
        model = fit(path, WEIGHTS, n_init=2, checkpoint=tmp_path / "kept")
        assert_same_fit(model, undisturbed(weighted=True, n_init=2))
    assert events.last_rounds == ALL_ROUNDS[4:] + ALL_ROUNDS
    assert events.worker_counts == [then] * bool(then)


@pytest.fixture
def kept(tmp_path):
    """The checkpoint of a weighted fit that was interrupted after its fourth round."""

    def interrupt(event):
        if event[:3] == ("rounds", 5, ROUNDS):
            raise KeyboardInterrupt

    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        fit(X, WEIGHTS, checkpoint=tmp_path / "kept")
    return tmp_path / "kept"


def test_the_same_rows_in_another_form_resume(kept, events, path):
    assert_same_fit(fit(path, WEIGHTS, checkpoint=kept), undisturbed(weighted=True))
    assert events.last_rounds == ALL_ROUNDS[4:]


def test_a_finished_run_is_not_run_again(kept, events):
    for _ in range(2):
        assert_same_fit(fit(X, WEIGHTS, checkpoint=kept), undisturbed(weighted=True))
    assert events.last_rounds == []


def with_last_bit_changed(values):
    values = values.copy()
    values.flat[1234] = np.nextafter(values.flat[1234], np.inf, dtype=values.dtype)
    return values


SWAPPED = [1, 0, *range(2, len(X))]
OTHERS = {
    "one value": {"rows": with_last_bit_changed(X)},
    "swapped rows": {"rows": X[SWAPPED]},
    "swapped columns": {"rows": X[:, ::-1]},
    "another type": {"rows": X.astype(float)},
    "one weight": {"weights": with_last_bit_changed(WEIGHTS)},
    "swapped weights": {"weights": WEIGHTS[SWAPPED]},
    "no weights": {"weights": None},
    "n_clusters": {"n_clusters": 11},
    "metric": {"metric": "cosine"},
    "init": {"init": "random"},
    "given centres": {"init": X[:12]},
    "n_init": {"n_init": 2},
    "max_iter": {"max_iter": 3},
    "tol": {"tol": 0.1},
    "balanced": {"balanced": True},
    "random_state": {"random_state": 1},
}


@pytest.mark.parametrize("other", OTHERS)
def test_another_run_is_never_resumed(kept, events, other):
    given = {"rows": X, "weights": WEIGHTS} | OTHERS[other]
    model = fit(**given, checkpoint=kept)
    assert events.last_rounds[0] == 1
    assert_same_fit(model, fit(**given))


def _flip_a_bit(place):
    content = bytearray((place / "Run_centres/c.0.0").read_bytes())
    content[5] ^= 1
    (place / "Run_centres/c.0.0").write_bytes(content)


def _replace(file, old, new):
    text = json.dumps(json.loads(file.read_text()))
    assert old in text
    file.write_text(text.replace(old, new))


DAMAGE = {
    "a flipped bit": _flip_a_bit,
    "a short chunk": lambda place: (place / "Run_centres/c.0.0").write_bytes(b"1234"),
    "a missing chunk": lambda place: (place / "Run_centres/c.0.0").unlink(),
    "an array's metadata": lambda place: (place / "Run_centres/zarr.json").write_text("{"),
    "a number": lambda place: _replace(place / "zarr.json", '"n_iter": 4', '"n_iter": 6'),
    "a name": lambda place: _replace(place / "zarr.json", '"loops"', '"hoops"'),
    "a short manifest": lambda place: (place / "zarr.json").write_text('{"zarr'),
    "no manifest": lambda place: (place / "zarr.json").unlink(),
}


@pytest.mark.filterwarnings("ignore:Starting again, since the checkpoint .* is damaged")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_a_new_one(kept, events, damage):
    DAMAGE[damage](*kept.iterdir())
    for rounds in (ALL_ROUNDS, []):
        assert_same_fit(fit(X, WEIGHTS, checkpoint=kept), undisturbed(weighted=True))
        assert events.last_rounds == rounds


def test_damage_is_reported(kept):
    _flip_a_bit(*kept.iterdir())
    with pytest.warns(UserWarning, match="is damaged: its values are not those that were written"):
        fit(X, WEIGHTS, checkpoint=kept)


def test_foreign_files_are_left_alone(kept):
    (place,) = kept.iterdir()
    files = [kept / "notes.txt", kept / "zarr.json", place / "mine"]
    for file in files:
        file.write_text(file.name)
    assert_same_fit(fit(X, WEIGHTS, checkpoint=kept), undisturbed(weighted=True))
    assert [file.read_text() for file in files] == [file.name for file in files]


@pytest.mark.parametrize("name", ["file", "file/folder", "x" * 300])
def test_an_unwritable_path_is_refused_before_the_work(events, tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="Cannot write"):
        fit(X, checkpoint=tmp_path / name)
    assert not events


def test_a_full_disk_does_not_end_the_run(new_trap, tmp_path):
    new_trap(PUBLISH, traps.fail_to_read, 3).set()
    with pytest.warns(UserWarning, match="Going on without a new checkpoint: the disk is unwell"):
        assert_same_fit(fit(X, checkpoint=tmp_path / "kept"), undisturbed())


def test_a_run_is_overtaken_by_another_on_its_checkpoint(new_trap, events, tmp_path):
    (trap := new_trap(PUBLISH, work_on, 5)).set()
    slow = in_background(fit, X, checkpoint=tmp_path / "kept")
    eventually(lambda: trap.victims)
    assert_same_fit(fit(X, checkpoint=tmp_path / "kept"), undisturbed())
    assert events.last_rounds == ALL_ROUNDS[2:]
    trap.release()
    assert_same_fit(slow(), undisturbed())


def test_runs_that_race_on_one_checkpoint_end_right(tmp_path):
    expected = undisturbed(n_init=2)
    outcomes = [in_background(fit, X, n_init=2, checkpoint=tmp_path / "kept") for _ in range(3)]
    for outcome in outcomes:
        assert_same_fit(outcome(), expected)
    assert len(list((tmp_path / "kept").iterdir())) == 1


def test_a_layout_of_other_links_with_the_same_lengths_is_never_resumed(events, tmp_path):
    def layout(step, **options):
        links = (np.arange(40)[:, None] + step * np.arange(1, 5)) % 40
        matrix = csr_array((np.tile([1.0, 2, 3, 4], 40), links.ravel(), np.arange(41) * 4))
        model = UMAP(n_neighbors=4, metric="precomputed", init="random", n_epochs=10, **options)
        return model.fit(matrix).embedding_

    layout(1, checkpoint=tmp_path)
    assert_array_equal(layout(3, checkpoint=tmp_path), expected := layout(3))
    assert progress.RESUMING not in events
    assert_array_equal(layout(3, checkpoint=tmp_path), expected)
    assert progress.RESUMING in events
