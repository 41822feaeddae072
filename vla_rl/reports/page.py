"""Rendering a page from its template. A page has no script, and embeds everything that it shows."""

import base64
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vla_rl.reports import formatting, tables
from vla_rl.reports.formatting import encodable
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.progress import clock
from vla_rl.storage import remove, replacing, write_text

_KINDS = {".csv": "text/csv", ".json": "application/json", ".svg": "image/svg+xml"}


def write_page(folder: RunFolder, template: str, files: Mapping[str, str], **values: Any) -> None:
    """Render `template` with `values` as the report. `files` go into `tables/`, and into the page as downloads."""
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
    """Return a data URL for `content`, whose MIME type is `kind`."""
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
    filters = (
        *(formatting.percent, formatting.points, formatting.interval, formatting.p_value, formatting.evidence),
        *(formatting.mean_value, formatting.mean_interval, formatting.direction),
        *(formatting.verdict, formatting.return_verdict, clock),
        *(tables.side_title, tables.difference_title, tables.total_title, tables.suite_rows),
    )
    pages.filters |= {each.__name__: each for each in filters}
    pages.filters |= {"grouped": "{:,}".format, "embed": embed}
    return pages
