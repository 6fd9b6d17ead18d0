"""A run's HTML page: its verdict and provenance around the parts that its stages rendered."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vitalfew.report import sentences
from vitalfew.store.files import write_atomically
from vitalfew.store.runs import Manifest, get_run_directory
from vitalfew.store.store import Store
from vitalfew.utils.formatting import format_named_values, format_value
from vitalfew.utils.progress import format_duration


@cache
def _get_environment() -> Environment:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {
        "sentences": sentences,
        "format_duration": format_duration,
        "format_value": format_value,
        "format_named_values": format_named_values,
    }
    return environment


def render_template(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(values)


def write_page(store: Store, manifest: Manifest) -> None:
    stages = manifest["stages"]
    parts = {
        name: store.read_bytes(stage).decode()
        for name, stage in stages.items()
        if stage["file"].endswith(".html")
    }
    page = render_template("page.html", run=manifest, findings=manifest["result"], parts=parts)
    write_atomically(get_run_directory(store, manifest["run"]) / "report.html", page.encode())
