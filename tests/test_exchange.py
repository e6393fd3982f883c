"""Workers combine values in row order, and a model's ranges meet to the bits of one worker."""

import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from operator import add

import numpy as np
import pytest

from benchmarks.benchdata import embeddings
from distgpu import KMeans
from distgpu.backend.select import get_backend
from distgpu.kmeans import assignment, means
from distgpu.runtime import alone, jobs
from distgpu.runtime.inputs import BadRowError
from distgpu.runtime.peers import Peers
from distgpu.runtime.room import plan_here
from distgpu.runtime.shard import Shard
from distgpu.runtime.wire import pack, unpack
from tests.oracles import assert_same_fit

X = embeddings(np, 4000, 20)


class Post:
    """Between threads, with the copies that a network would make."""

    def __init__(self, rank, boxes, sent):
        self.rank, self.boxes, self.sent = rank, boxes, sent

    def send(self, tag, values):
        for rank, value in values.items():
            frames = [bytearray(getattr(frame, "data", frame)) for frame in pack(value)]
            self.sent[self.rank] += sum(map(len, frames))
            self.boxes[tag, self.rank, rank].put(frames)

    def receive(self, tag, sender):
        return unpack(self.boxes[tag, sender, self.rank].get(timeout=100))


def on_threads(size, work, sent=None):
    boxes, sent = defaultdict(queue.SimpleQueue), [0] * size if sent is None else sent
    peers = [Peers(rank, size, Post(rank, boxes, sent)) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, peers))


@pytest.mark.parametrize("size", [2, 3, 4, 7, 13, 64])
def test_every_worker_gets_the_same_values_in_row_order(size):
    def work(peers):
        rank, ranks = peers.rank, list(range(size))
        assert peers.exchange([(rank, to) for to in ranks]) == [(each, rank) for each in ranks]
        assert list(peers.collect(rank)) == ([] if rank else ranks[1:])
        return peers.fold(lambda: [rank], add), peers.share(rank), peers.once(lambda: [rank])

    assert on_threads(size, work) == [(list(range(size)), list(range(size)), [0])] * size


def test_every_worker_hears_of_the_earliest_bad_row():
    def compute(rank):
        if rank in (3, 4, 6):
            raise BadRowError(rank)
        return rank

    def work(peers):
        with pytest.raises(BadRowError) as error:
            peers.fold(lambda: compute(peers.rank), add)
        return error.value.args

    assert on_threads(7, work) == [(3,)] * 7


def fit_on_threads(size, model, monkeypatch, sent=None, **given):
    def run_alone(job, backend, limit, keeper, *call):
        def work(peers):
            own = peers.ranges(len(X))[peers.rank]
            part = job.part(range(own.start, own.stop))
            shard = Shard(part, get_backend(backend), plan_here(part, backend, limit), False)
            return alone.attempt(shard, len(X), peers, keeper, *call)

        outcomes = on_threads(size, work, sent)
        xp, columns = get_backend(backend).xp, zip(*(o.arrays for o in outcomes), strict=True)
        return outcomes[0]._replace(arrays=list(map(xp.concatenate, columns)))

    with monkeypatch.context() as patch:
        patch.setattr(jobs, "run_alone", run_alone)
        return KMeans(**model.get_params()).fit(X, **given)


@pytest.fixture
def overlapping(backend, monkeypatch):
    monkeypatch.setattr(means, "OVERLAPPED_BYTES", 0)
    if backend == "gpu":
        monkeypatch.setattr("distgpu.backend.gpu.tracker.SKIPPING_PRODUCTS", 0)
        monkeypatch.setattr("distgpu.backend.gpu.tracker.SHORTLIST_CENTRES", 40)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"n_clusters": 400}, None),
        ({"n_clusters": 3}, np.abs(X[:, 0])),
        ({"n_clusters": 50, "metric": "cosine"}, None),
        ({"n_clusters": 50, "balanced": True}, None),
        ({"n_clusters": 30, "init": np.repeat(X[:10], 3, axis=0)}, np.abs(X[:, 0])),
    ],
    ids=["movers", "more workers than clusters", "cosine", "balanced", "empty clusters"],
)
def test_searching_for_an_estimate_changes_no_bit(overlapping, options, weights, monkeypatch):
    model = KMeans(max_iter=6, **options).fit(X, sample_weight=weights)
    assert_same_fit(fit_on_threads(5, model, monkeypatch, sample_weight=weights), model)


def test_an_estimate_is_far_closer_than_a_round_moves(overlapping, monkeypatch):
    seen, follow = defaultdict(list), assignment.Assignment._follow

    def recording(self, centres):
        seen[self].append(centres.values)
        follow(self, centres)

    monkeypatch.setattr(assignment.Assignment, "_follow", recording)
    fit_on_threads(4, KMeans(50, init=X[:50], max_iter=4, tol=0), monkeypatch)
    for centres in seen.values():
        assert len(centres) == 1 + 2 * 4
        for old, estimate, new in zip(centres[::2], centres[1::2], centres[2::2], strict=False):
            assert 0 < abs(estimate - new).mean() < abs(new - old).mean() / 20


def test_no_worker_sends_much_more_than_one_model_a_round(backend, monkeypatch):
    sent = {rounds: [0] * 16 for rounds in (2, 6)}
    for rounds, counts in sent.items():
        fit_on_threads(16, KMeans(512, init=X[:512], max_iter=rounds, tol=0), monkeypatch, counts)
    two_limbs_and_centres = 512 * 20 * (2 * 4 + 4)
    assert (np.subtract(sent[6], sent[2]) / 4).max() < 1.2 * two_limbs_and_centres
