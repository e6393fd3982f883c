"""The memory plan: where a worker's rows stay, and in what blocks it works on them."""

import math
from typing import NamedTuple

from dask.utils import format_bytes

from distgpu.backend.footprint import Footprint, Searching
from distgpu.runtime.dataset import Reading
from distgpu.runtime.inputs import Home
from distgpu.runtime.job import Job, Shelving, Tier, Work

LEAST_BLOCK_ROWS, LEAST_BLOCK_PAIRS = 256, 1 << 25
"""A block has fewer rows than that only if they still meet about so many vectors in all."""
LONG_PIECE_BYTES = 64 << 20
STREAMED_BYTES = 256 << 20
"""A larger streamed block would only lengthen the wait for the first one."""
STREAMING_SHARE = 0.75
"""Of a small memory, most goes to long blocks, which saves more than a few resident rows."""
BLOCK_FLOPS = 1e15
"""A GPU notices a stop between blocks, so one takes it a few seconds at most."""
RESIDENT_BLOCKS = 16
RESULTS_SHARE = 1 / 3
"""Of the workers' free host memory, what results that Dask holds may take."""
SCRATCH_SHARE = 1 / 4
"""Shelves stay in a memory only if they leave so much of it for work, or all that is of use."""
CHUNK_BYTES, CHUNKS_A_LIMIT = 32 << 20, 16
WEIGHT_BYTES, NOTE_BYTES = 24, 16
"""For each row: its weight as stored, widened and scaled; what an algorithm notes of it."""


class NoRoomError(MemoryError, ValueError):
    """A job cannot fit, however its rows are streamed."""


class OverLimitError(NoRoomError):
    """A setting stands in its way, so waiting for memory would not help."""


def needed_size(count: float) -> str:
    """For a refusal. It is rounded up, so that a user who allows that much has enough."""
    return format_bytes(math.ceil(count * 1.01))


def spare_size(count: float) -> str:
    return format_bytes(int(max(count, 0)))


class Demand(NamedTuple):
    """All that the plan needs to know of a job, whatever its number of rows."""

    searching: Searching
    work: Work
    home: Home
    copied_bytes: int
    """The bytes that loading one row takes."""
    is_ready: bool
    """Whether the rows are an array that a backend on its device can use as it is."""
    can_lock: bool
    """Whether they can be pinned where they lie, with no copy."""
    weighted: bool
    reading: Reading
    weight_bytes: int
    """What reading the weights takes."""
    has_peers: bool = True

    @classmethod
    def of(cls, job: Job) -> "Demand":
        rows, work, weights = job.rows, job.work, job.weights and job.weights.reading()
        width, dtype = rows.shape[1], rows.dtype
        size = dtype.itemsize + (rows.data.dtype != dtype) * rows.data.dtype.itemsize
        return cls(
            Searching(width, dtype, job.metric, job.precision, work.vectors, work.method),
            work,
            rows.home,
            copied_bytes=width * size,
            is_ready=rows.is_ready,
            can_lock=rows.can_lock,
            weighted=weights is not None,
            reading=rows.reading(),
            weight_bytes=weights.overhead + 8 * weights.piece_rows
            if weights and weights.overhead
            else 0,
        )

    def alone(self) -> "Demand":
        return self._replace(work=self.work._replace(shared_bytes=0), has_peers=False)


class Room(NamedTuple):
    """The bytes that a job may take. On the CPU backend, the device is the host."""

    device: float = math.inf
    host: float = math.inf
    disk: float = math.inf


class Device(NamedTuple):
    backend: str
    name: str
    footprint: Footprint
    readers: int
    room: Room


class Plan(NamedTuple):
    """The first rows stay on the device, the next in pinned memory; the rest are read each pass."""

    rows: int
    block_rows: int
    resident_rows: int
    pinned_rows: int
    readers: int
    chunk_rows: int
    """The length of a chunk of lazy results."""
    keeps_results: bool
    """Whether per-row results are kept. If not, each read computes them again."""
    device_bytes: int
    """The peak that `distgpu.memory-limit` bounds: all but in-memory input and what it returns."""
    host_bytes: int
    """Beside a GPU, the peak in host memory."""
    least_bytes: int
    """The lowest limit that the job would accept."""
    spare_bytes: float
    """By how much the model may turn out larger, with no new plan."""
    tier: Tier = Tier.DEVICE
    scratch_bytes: int = 0
    """For a job with shelves, what it may use on its device beside them."""
    shelf_bytes: int = 0
    borrows_rows: bool = False
    """Whether the input's own array serves as the shelf of rows."""

    @property
    def disk_bytes(self) -> int:
        return self.shelf_bytes * (self.tier is Tier.DISK)


def make_plan(
    demand: Demand, device: Device, n_rows: int, limit: float, ceiling: float = math.inf
) -> Plan:
    """The fastest plan within a device's room and a limit, and if it can be, under a ceiling."""
    if demand.work.shelving:
        return _shelved_plan(demand, demand.work.shelving, device, n_rows, limit, ceiling)
    costs, room, on_gpu = _Costs(demand, device, n_rows), device.room, device.backend == "gpu"
    is_returned = demand.home is not Home.LAZY or demand.work.needs_results
    returned = costs.results * is_returned
    returned_there = returned * (not on_gpu or demand.home is Home.DEVICE)

    # What cannot be streamed. On the CPU, what the host needs is needed of the device.
    host = costs.least_host + (returned - returned_there)
    least = costs.device(costs.block_sizes()[-1], 0) + (0 if on_gpu else host)
    host_cause = demand.work.cause + _long_pieces(demand)
    cause = demand.work.cause if on_gpu else host_cause
    _require(least, limit, _LIMIT, cause)
    _require(least + returned_there, room.device, _GPU if on_gpu else _HOST, cause)
    if on_gpu:
        _require(host, room.host, _HOST, host_cause)
    budget = min(limit, max(ceiling, least), room.device - returned_there)

    # The host's spare memory goes to readers and results first, and then to rows.
    spare, margin = room.host - host if on_gpu else budget - least, demand.reading.margin
    readers = int(min(costs.most_readers, 1 + spare / 4 / max(costs.reader + margin, 1)))
    keeps_results = is_returned or costs.results <= spare / 3
    host += (readers - 1) * costs.reader + costs.results * (keeps_results and not is_returned)
    host += int(min(readers * margin, spare / 3))
    beside = 0 if on_gpu else host
    block, resident = _split(costs, budget - beside)
    pinned = 0
    if on_gpu and costs.is_repeated and demand.home is not Home.DEVICE:
        fitting = n_rows if demand.can_lock else (room.host - host) / demand.copied_bytes
        pinned = int(min(n_rows - resident, fitting))
        host += 0 if demand.can_lock else pinned * demand.copied_bytes

    peak = costs.device(block, resident) + beside
    return Plan(
        n_rows,
        block_rows=block,
        resident_rows=resident,
        pinned_rows=pinned,
        readers=readers,
        chunk_rows=chunk_rows(demand.copied_bytes, demand.work, limit),
        keeps_results=keeps_results,
        device_bytes=peak,
        host_bytes=host - beside,
        least_bytes=least,
        spare_bytes=min(budget - peak, room.host - host) / 3,
    )


def _shelved_plan(
    demand: Demand, shelving: Shelving, device: Device, n_rows: int, limit: float, ceiling: float
) -> Plan:
    """The plan of a job with shelves. It streams its rows once, and then works in that memory."""
    work, room, on_gpu = demand.work, device.room, device.backend == "gpu"
    copies = max(work.row_copies, 1)  # even checking them takes memory
    met = (1, (), 0) if shelving.keeps_rows else (work.vectors, (), work.model_bytes)
    one_pass = demand._replace(work=Work(*met, method=work.method, row_copies=copies))

    def reading(most: float, host: float) -> Plan:
        return make_plan(one_pass, device._replace(room=Room(host=host)), n_rows, math.inf, most)

    slowest, beside = reading(0, math.inf), 0 if on_gpu else work.host_bytes
    least = max(slowest.least_bytes, shelving.least_bytes + beside)
    _require(least, limit, _LIMIT, work.cause)
    _require(least, room.device, _GPU if on_gpu else _HOST, work.cause)

    # Results that do not fit are refused by whoever would hold them, who knows their whole size.
    results = n_rows * work.result_bytes * work.needs_results
    results_there = results * (not on_gpu or demand.home is Home.DEVICE)
    tier, scratch, host = Tier.DEVICE, shelving.ample_bytes, 0
    kept, borrows = _shelf_bytes(demand, shelving, n_rows, on_gpu, tier)
    if shelving.stays:
        kept += work.model_bytes
        sharing = "more workers can share" if n_rows > shelving.row_step else "must stay together"
        least, where = least + kept, f"for a worker's {n_rows:,} rows, which {sharing}"
        _require(least, limit, _LIMIT, work.cause, where)
        _require(least, room.device, _GPU if on_gpu else _HOST, work.cause, where)
    budget = max(least, min(limit, ceiling, room.device - results_there))
    if shelving.stays:  # Half of what is spare is for a model that turns out larger.
        scratch = int(min(scratch, shelving.least_bytes + (budget - least) / 2))
    elif kept + max(least, min(scratch, budget * SCRATCH_SHARE)) > budget:
        tier = Tier.DISK
        kept, borrows = _shelf_bytes(demand, shelving, n_rows, on_gpu, tier)

    reading_host = math.inf
    if on_gpu:
        # What comes from other workers, the host or the disk passes through the host.
        passes = demand.has_peers or tier is not Tier.DEVICE
        least_reading = _Costs(one_pass, device, n_rows).least_host
        least_host = least_reading + work.host_bytes + shelving.least_bytes * passes
        _require(least_host, room.host, _HOST, work.cause)
        host_spare = max(0, room.host - least_host - (results - results_there))
        if tier is Tier.DISK and kept <= host_spare * (1 - SCRATCH_SHARE):
            tier, host_spare = Tier.HOST, host_spare - kept
        if passes:
            scratch = int(min(scratch, shelving.least_bytes + host_spare / 2))
        host = work.host_bytes + kept * (tier is Tier.HOST) + scratch * passes
        reading_host = least_reading + host_spare / 2
    if tier is Tier.DISK and kept > room.disk:
        raise NoRoomError(
            f"This job has no room in memory for what it keeps of each row, so a worker needs "
            f"{needed_size(kept)} of disk, and only "
            f"{spare_size(room.disk)} is free. Add workers, or set their local_directory "
            "or Dask's temporary-directory to a larger disk."
        )

    kept_there = kept * (tier is Tier.DEVICE)
    scratch = int(max(shelving.least_bytes, min(scratch, budget - kept_there - beside)))
    plan = reading(budget - kept_there, reading_host)
    return plan._replace(
        chunk_rows=chunk_rows(demand.copied_bytes, work, limit),
        keeps_results=results <= room.host * RESULTS_SHARE,
        device_bytes=kept_there + max(plan.device_bytes, scratch + beside),
        host_bytes=plan.host_bytes + host,
        least_bytes=least,
        spare_bytes=(budget - kept - scratch - beside) if shelving.stays else 0,
        tier=tier,
        scratch_bytes=scratch,
        shelf_bytes=kept,
        borrows_rows=borrows,
    )


def _shelf_bytes(
    demand: Demand, shelving: Shelving, n_rows: int, on_gpu: bool, tier: Tier
) -> tuple[int, bool]:
    """The shelves' size, and whether the input's own array serves as the shelf of rows."""
    if not shelving.keeps_rows:
        return n_rows * shelving.row_bytes, False
    width, dtype, _, precision, *_ = demand.searching
    usable = {Home.DEVICE: on_gpu, Home.HOST: not on_gpu or tier is not Tier.DEVICE}
    borrows = demand.is_ready and not shelving.changes_rows and usable[demand.home]
    size = (precision.dtype if shelving.changes_rows else dtype).itemsize
    return n_rows * (shelving.row_bytes + width * size * (not borrows)), borrows


def chunk_rows(row_bytes: int, work: Work, limit: float) -> int:
    """The rows in a chunk of lazy results: small beside the limit, and within a streamed block."""
    # A tile reads its model anew, which should cost no more than its result does.
    wanted = max(CHUNK_BYTES, min(work.model_bytes, STREAMED_BYTES) * bool(work.further_vectors))
    fitting = min(wanted, limit / CHUNKS_A_LIMIT) / max(work.result_bytes, 1)
    return 1 << max(int(min(fitting, STREAMED_BYTES / row_bytes)), 1).bit_length() - 1


def _split(costs: "_Costs", budget: float) -> tuple[int, int]:
    """The rows in a block, and how many stay on the device."""
    n_rows, sizes = costs.n_rows, costs.block_sizes()
    if costs.is_repeated:
        for block in sizes:
            if block * RESIDENT_BLOCKS >= sizes[0] and costs.device(block, n_rows) <= budget:
                return block, n_rows
    least = costs.device(sizes[-1], 0)
    allowed = least + (budget - least) * STREAMING_SHARE if costs.is_repeated else budget
    short = [block for block in sizes if block * costs.loaded <= STREAMED_BYTES]
    block = next((block for block in short if costs.device(block, 0) <= allowed), sizes[-1])
    fitting = (budget - costs.device(block, 0)) // costs.kept if costs.is_repeated else 0
    return block, int(min(n_rows, fitting // LEAST_BLOCK_ROWS * LEAST_BLOCK_ROWS))


class _Costs:
    """What the parts of one worker's job take, in bytes."""

    def __init__(self, demand: Demand, device: Device, n_rows: int) -> None:
        searching, work, footprint = demand.searching, demand.work, device.footprint
        on_gpu = device.backend == "gpu"
        self.n_rows, self.is_repeated, self._demand = n_rows, work.rounds > 1, demand
        self._footprint = footprint
        is_here = demand.home is (Home.DEVICE if on_gpu else Home.HOST)
        self.loaded = 0 if is_here and demand.is_ready else demand.copied_bytes
        self._held = self.loaded + footprint.prepared + WEIGHT_BYTES * demand.weighted
        self.kept = self._held + footprint.tracked + NOTE_BYTES
        self._result = work.result_bytes
        real_row = searching.width * searching.precision.dtype.itemsize
        self._passing = 2 * self._result + work.row_copies * real_row
        self.results, self.shared = n_rows * self._result, work.shared_bytes

        piece_rows, overhead, _ = demand.reading
        piece = piece_rows * demand.copied_bytes
        # A pinned buffer is rounded up to a power of two.
        self.reader = overhead + 2 * piece * (on_gpu and not is_here)
        self.most_readers = min(device.readers, math.ceil(n_rows / piece_rows) + 1)
        # The last piece that was decoded is kept.
        self.least_host = self.shared + self.reader + piece * bool(overhead) + demand.weight_bytes
        self.least_host += work.host_bytes

        sample = 2 * work.sample_rows * real_row
        self._sampling = sample + footprint.working(work.sample_rows) + work.sample_bytes

    def device(self, block: int, resident: int) -> int:
        streamed = min(2 * block, self.n_rows - resident) * self._held
        working = self._footprint.working(block) + block * self._passing
        modelling = working + self._demand.work.model_bytes + self.shared
        return resident * self.kept + streamed + max(modelling, self._sampling)

    def block_sizes(self) -> list[int]:
        """The lengths that a block may have, longest first. Powers of two suit stored chunks."""
        width, vectors = self._demand.searching.width, self._demand.work.vectors
        least = min(LEAST_BLOCK_ROWS, max(1, LEAST_BLOCK_PAIRS // vectors))
        longest = min(self.n_rows, max(least, int(BLOCK_FLOPS / (2 * width * vectors))))
        powers = range((longest - 1).bit_length() - 1, least.bit_length() - 2, -1)
        return [longest, *(1 << power for power in powers)]


_LIMIT = "memory", "the limit is {}. Raise distgpu.memory-limit."
_GPU = "GPU memory", "only {} is free. Free some, or use a larger GPU."
_HOST = (
    "host memory",
    "only {} is free. Free some, or on a cluster raise the workers' memory_limit.",
)


_ANYWHERE = "wherever it runs, even with its rows streamed"


def _long_pieces(demand: Demand) -> str:
    piece_rows, overhead, _ = demand.reading
    if not overhead or piece_rows * demand.copied_bytes <= LONG_PIECE_BYTES:
        return ""
    return (
        f"The rows are read {piece_rows:,} at a time. Smaller chunks or row groups would take "
        "less memory, and `distgpu convert` writes those. "
    )


def _require(
    need: int, room: float, kind: tuple[str, str], cause: str, where: str = _ANYWHERE
) -> None:
    if need > room:
        raise (OverLimitError if kind is _LIMIT else NoRoomError)(
            f"{cause}This job needs at least {needed_size(need)} of {kind[0]} {where}, and "
            f"{kind[1].format(spare_size(room))}"
        )
