"""The workers of one job, and the ways in which they combine values.

All of them run the same algorithm, so each makes the same calls here in the same order.
"""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import nullcontext
from functools import cached_property
from itertools import count, pairwise
from typing import Any, Protocol, TypeVar

from distgpu.runtime.inputs import BadRowError

T = TypeVar("T")


class cached_together(cached_property[T]):
    """A cached property that waits for other workers.

    Python 3.11's holds one lock for all the objects of a class. Two jobs on one worker, or two
    workers in one process, would then wait for each other forever.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        super().__init__(compute)
        self.lock = nullcontext()


class Post(Protocol):
    def send(self, tag: int, values: dict[int, Any]) -> None:
        """Return once each of these workers has its value."""

    def receive(self, tag: int, sender: int) -> Any: ...


class Peers:
    """Workers are ranked in the order of their rows. What they receive is not for changing."""

    def __init__(self, rank: int = 0, size: int = 1, post: Any = None) -> None:
        self.rank, self.size = rank, size
        self._post: Post = post
        self._tags = count()

    def ranges(self, length: int) -> list[slice]:
        """Each worker's share of a model's rows."""
        edges = (length * rank // self.size for rank in range(self.size + 1))
        return [slice(*ends) for ends in pairwise(edges)]

    def fold(self, compute: Callable[[], T], combine: Callable[[T, T], T]) -> T:
        """Combine what each worker computes, in row order, and give all of them the result.

        A bad row is reported in that order too, so that an error names the earliest.
        """
        if self.size == 1:
            return compute()
        value: Any
        try:
            value = compute()
        except BadRowError as error:
            value = error
        tag = next(self._tags)
        for child in self._children():
            later = self._post.receive(tag, child)
            if not isinstance(value, BadRowError):
                value = later if isinstance(later, BadRowError) else combine(value, later)
        if self.rank:
            self._post.send(tag, {self._parent(): value})
        if isinstance(value := self.broadcast(value), BadRowError):
            raise value
        return value

    def run(self, action: Callable[[], Any]) -> None:
        """Return once every worker has done this. If any met a bad row, all raise the earliest."""
        self.fold(action, lambda *_: None)

    def broadcast(self, value: Any) -> Any:
        """The first worker's value."""
        if self.size == 1:
            return value
        tag = next(self._tags)
        if self.rank:
            value = self._post.receive(tag, self._parent())
        for child in reversed(self._children()):
            self._post.send(tag, {child: value})
        return value

    def once(self, compute: Callable[[], T]) -> T:
        """What the first worker alone computes."""
        return self.broadcast(None if self.rank else compute())

    def collect(self, value: T) -> Iterator[T]:
        """On the first worker, the others' values as they are read. On those, nothing."""
        tag = next(self._tags)
        if self.rank:
            self._post.send(tag, {0: value})
            return iter(())
        return (self._post.receive(tag, rank) for rank in range(1, self.size))

    def exchange(self, parts: Sequence[T]) -> list[T]:
        """Give each worker its part, and return the parts that they have for this one."""
        tag = next(self._tags)
        if self.size > 1:
            self._post.send(tag, {rank: parts[rank] for rank in self._others()})
        return [
            parts[rank] if rank == self.rank else self._post.receive(tag, rank)
            for rank in range(self.size)
        ]

    def ask(self, questions: Sequence[Sized], answer: Callable[[Any], Any]) -> Iterator[Any]:
        """Each other worker's `answer` to its question from this one, or None to an empty one.

        One answer is made at a time.
        """
        asked, tag = self.exchange(questions), next(self._tags)
        for rank in self._others():
            if len(asked[rank]):
                self._post.send(tag, {rank: answer(asked[rank])})
        return (
            self._post.receive(tag, rank) if len(question) and rank != self.rank else None
            for rank, question in enumerate(questions)
        )

    def share(self, part: T) -> list[T]:
        """Every worker's part."""
        return self.exchange([part] * self.size)

    def _others(self) -> list[int]:
        """The other ranks, from the next one on, so that not all send to the same worker first."""
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def _parent(self) -> int:
        """Its parent in a binomial tree, where a rank's descendants are those just after it."""
        return self.rank & (self.rank - 1)

    def _children(self) -> list[int]:
        reach = self.rank & -self.rank or self.size
        steps = (1 << level for level in range((reach - 1).bit_length()))
        return [self.rank + step for step in steps if self.rank + step < self.size]
