"""An HTTP request and its reply, as plain data."""

import gzip
import io
import re
from dataclasses import dataclass, field

Headers = list[tuple[str, str]]
GZIP_MAGIC = b"\x1f\x8b"


@dataclass
class Sent:
    method: str
    url: str
    headers: Headers = field(default_factory=list)
    body: bytes | None = None
    """None where a file gives no body: then any body matches."""


@dataclass
class Reply:
    status: int = 200
    reason: str = ""
    headers: Headers = field(default_factory=list)
    body: bytes = b""
    error: str | None = None
    """ "timeout" or "reset", in place of all the rest."""


@dataclass(eq=False)
class Exchange:
    request: Sent
    reply: Reply
    times: int = 1
    place: str = ""
    """The file and line that it was read from."""


def header(headers: Headers, name: str) -> str:
    return next((value for key, value in headers if key.lower() == name), "")


def without(headers: Headers, *names: str) -> Headers:
    return [(key, value) for key, value in headers if key.lower() not in names]


def charset(headers: Headers) -> str:
    found = re.search(r"charset=\"?([\w.:-]+)", header(headers, "content-type"), re.IGNORECASE)
    return found[1] if found else "utf-8"


def as_text(body: bytes, encoding: str = "utf-8") -> str | None:
    """`body` as text, if that text gives the same bytes back."""
    try:
        text = body.decode(encoding)
        return text if text.encode(encoding) == body else None
    except (UnicodeError, LookupError):
        return None


def inflated(body: bytes, coding: str = "gzip") -> bytes | None:
    """`body` with its content coding undone, or None if it is not in that coding."""
    if coding == "gzip" and not body.startswith(GZIP_MAGIC):
        return None
    import urllib3  # It undoes every coding that a Python client can ask for.

    try:
        plain: bytes = urllib3.HTTPResponse(io.BytesIO(body), {"content-encoding": coding}).data
    except urllib3.exceptions.DecodeError:
        return None
    return None if plain == body else plain


def on_the_wire(reply: Reply, method: str) -> Reply:
    """`reply` as a server would send it. Files hold gzip bodies unpacked, and no length."""
    body, headers = reply.body, without(reply.headers, "transfer-encoding")
    if method == "HEAD":
        return Reply(reply.status, reply.reason, headers)
    if body and header(headers, "content-encoding").lower() == "gzip" and not body.startswith(GZIP_MAGIC):
        body = gzip.compress(body, mtime=0)
    headers = [*without(headers, "content-length"), ("Content-Length", str(len(body)))]
    return Reply(reply.status, reply.reason, headers, body)
