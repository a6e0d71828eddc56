"""Render the HTML pages from the files in `templates/`."""

from base64 import b64encode
from typing import Any

import jinja2


def render_template(template: str, **values: Any) -> str:
    """Return a template filled with the values. All are escaped, so no user's text becomes HTML."""
    loader = jinja2.PackageLoader("fedbeat.reports", "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(template).render(**values)


def data_url(image_format: str, content: bytes) -> str:
    """Return an image as a URL that holds the image itself."""
    return f"data:image/{image_format};base64,{b64encode(content).decode()}"
