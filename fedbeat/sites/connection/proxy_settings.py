"""Proxy settings in the form that every library reads, and so never quotes in an error."""

import os
from urllib.parse import quote

PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")


def normalize_proxy_url(setting: str) -> str:
    """Add `http://` if there is no scheme, as curl does, and escape the user and the password.

    A URL parser takes the text before a `/` or `#` in a password for a port, and quotes it.
    """
    setting = setting.strip()
    scheme, separator, rest = setting.partition("://")
    if not (separator and scheme.isalnum()):
        scheme, rest = "http", setting
    credentials, at, location = rest.rpartition("@")
    escaped = quote(credentials, safe=":%", errors="surrogateescape")
    return f"{scheme.lower()}://{escaped}{at}{location}"


def normalize_proxy_variables() -> None:
    """Rewrite the variables that hold credentials, for the libraries that download or log."""
    for name, setting in list(os.environ.items()):
        if name.upper() in PROXY_VARIABLES and "@" in setting:
            os.environ[name] = normalize_proxy_url(setting)
