"""Filling a template, and writing it with its tables. A page has no script, and everything it shows is inside it."""

import base64
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vla_rl.reports import tables, wording
from vla_rl.reports.wording import encodable
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.progress import clock
from vla_rl.storage import remove, replacing, write_text

_KINDS = {".csv": "text/csv", ".json": "application/json", ".svg": "image/svg+xml"}


def write_page(folder: RunFolder, template: str, files: Mapping[str, str], **values: Any) -> None:
    """`files` go into `tables/`, and into the page too, so that it can be passed on alone."""
    links = {name: embed(text.encode(), _KINDS.get(Path(name).suffix, "text/plain")) for name, text in files.items()}
    page = _templates().get_template(template).render(downloads=links, **values)
    if files:
        with replacing(folder.tables) as aside:
            aside.mkdir()
            for name, text in files.items():
                (aside / name).write_bytes(text.encode())
    else:
        remove(folder.tables)
    write_text(folder.report, encodable(page))


def embed(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


@cache
def _templates() -> Environment:
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    shown = (wording.percent, wording.points, wording.interval, wording.p_value, wording.direction, wording.evidence)
    laid_out = (wording.verdict, tables.side_title, tables.difference_title, tables.total_title, tables.suite_lines)
    pages.filters |= {each.__name__: each for each in (*shown, *laid_out, clock)}
    pages.filters |= {"grouped": "{:,}".format, "embed": embed}
    return pages
