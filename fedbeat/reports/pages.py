"""The templates of the HTML pages."""

from base64 import b64encode
from typing import Any

import jinja2


def rendered(template: str, **values: Any) -> str:
    """Every value is escaped, so a user's text stays text."""
    loader = jinja2.PackageLoader("fedbeat.reports", "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(template).render(**values)


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{b64encode(content).decode()}"
