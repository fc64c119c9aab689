"""Whether a URL that a request names is one that the operator has listed."""

from collections.abc import Iterable
from urllib.parse import unquote, urlsplit


def url_is_listed(url: str, prefixes: Iterable[str]) -> bool:
    """True if `url` has a prefix's scheme, host and port, and lies at or below its path."""
    # Parsers disagree about such URLs, so the one that opens it might see another host.
    if "\\" in url or not url.isprintable() or " " in url:
        return False
    try:
        origin, path = _split(url)
        listed = [_split(prefix) for prefix in prefixes]
    except ValueError:
        return False
    return ".." not in path and any(origin == at and path[: len(under)] == under for at, under in listed)


def _split(url: str) -> tuple[tuple[str, str | None, int], list[str]]:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or "@" in parts.netloc:
        raise ValueError(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return (parts.scheme, parts.hostname, port), [name for name in unquote(parts.path).split("/") if name]
