"""Reading the HTML pages that fedbeat writes."""

import re
from html import unescape
from pathlib import Path

# Chromium's flags that keep it off the network.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def page_text(path="report.html"):
    """Return the words of a page's body, with one space between them."""
    body = Path(path).read_text("utf-8").partition("<body>")[2]
    return " ".join(unescape(re.sub("<[^>]*>", " ", body)).split())
