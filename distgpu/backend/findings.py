"""What a check of an installation finds."""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple


class Verdict(Enum):
    OK = "ok"
    WARNING = "warning"
    FAULT = "FAULT"


class Finding(NamedTuple):
    subject: str
    text: str
    verdict: Verdict = Verdict.OK
    cure: str = ""


def attempt(subject: str, check: Callable[[], str], cure: str) -> Finding:
    """What a check returns, or else the error that it raises, as a fault."""
    try:
        return Finding(subject, check())
    except Exception as error:
        return Finding(subject, describe_error(error), Verdict.FAULT, cure)


def describe_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
