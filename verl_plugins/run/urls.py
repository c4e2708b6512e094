"""URLs without the keys that people put in them."""

import re

MASK = "***"
_AFTER_SCHEME = re.compile(r"""(?<=[a-zA-Z0-9]://)[^\s"'<>]+""")
_KEY_IN_PATH = re.compile(r"(?<=/)(?=[\w:=-]*\d)(?=[\w:=-]*[a-zA-Z])[\w:=-]{16,}(?=/|$)")


def mask_urls(text: str) -> str:
    """Masks each URL's user and password, its query, and any part of its path that looks like a token."""
    return _AFTER_SCHEME.sub(lambda match: _masked(match[0]), text)


def _masked(url: str) -> str:
    address, *query = re.split(r"[?#]", url, maxsplit=1)
    if "@" in "".join(query):  # a password may hold "?", and a query "@"
        return MASK
    _, at, address = address.rpartition("@")
    return f"{MASK * bool(at)}{at}{_KEY_IN_PATH.sub(MASK, address)}{f'?{MASK}' * bool(query)}"
