"""Fill the page's template, which escapes every value."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from distgpu.workflow.record import RunRecord, moment
from distgpu.workflow.report import scatter
from distgpu.workflow.report.charts import charts_of
from distgpu.workflow.report.embeddings import Sample


def render(run: RunRecord, samples: Mapping[str, Sample]) -> str:
    return _template().render(
        run=run,
        title=PurePath(run.workflow or run.output).stem,
        longest=max(step.seconds or 0 for step in run.steps) or 1,
        circumstances=_circumstances(run),
        charts_of=lambda step: list(charts_of(step)),
        scatters={name: scatter.scatter(sample) for name, sample in samples.items()},
        scatter_size=(scatter.WIDTH, scatter.HEIGHT),
    )


def _circumstances(run: RunRecord) -> list[tuple[str, Any]]:
    def listed(versions: Mapping[str, str]) -> str:
        return ", ".join(map("\N{NO-BREAK SPACE}".join, versions.items()))

    facts = [
        ("workflow", run.workflow),
        ("output", run.output),
        ("scheduler", run.cluster and (run.cluster["address"] or "local")),
        *run.settings.items(),
        ("versions", listed(run.versions)),
        *(("on workers", listed(own)) for own in run.worker_versions if own != run.versions),
    ]
    return [fact for fact in facts if fact[1]]


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "duration": _duration,
        "moment": moment,
        "as_typed": _as_typed,
    }
    return environment.get_template("page.html")


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 100:
        return f"{seconds:.{1 + (seconds < 1)}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else "{} h {} min".format(*divmod(minutes, 60))


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
