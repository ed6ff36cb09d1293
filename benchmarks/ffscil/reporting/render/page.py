"""A report as one page that needs no other file, no script and no network."""

from __future__ import annotations

import base64
import mimetypes
from typing import TYPE_CHECKING

from jinja2 import Environment, FileSystemLoader

from ffscil.io.paths import package_dir
from ffscil.reporting.render.delivery import SIGNATURE
from ffscil.reporting.render.formats import shown
from ffscil.reporting.render.table import Name, Number, Table, group_rows, name_of

if TYPE_CHECKING:
    from ffscil.reporting.render.document import Document


def _data_url(name: str, content: bytes) -> str:
    kind = mimetypes.guess_type(name)[0] if name.endswith((".png", ".pdf")) else "text/plain;charset=utf-8"
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def as_html(document: Document) -> str:
    environment = Environment(
        loader=FileSystemLoader(package_dir("ffscil.reporting.render")), autoescape=True, trim_blocks=True
    )
    environment.tests.update(
        table=lambda value: isinstance(value, Table), number=lambda value: isinstance(value, Number)
    )
    environment.globals.update(data_url=_data_url, group_rows=group_rows, name_of=name_of, shown=shown, Name=Name)
    protocols = list(dict.fromkeys(item.content.protocol for item in document.items if item.content.protocol))
    return environment.get_template("page.html").render(
        document=document, protocols=protocols, spread=document.style.spread or "ci", signature=SIGNATURE
    )
