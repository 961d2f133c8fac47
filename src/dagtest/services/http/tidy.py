"""Turns real traffic into exchanges that are safe to commit and easy to read in a diff."""

import re
from dataclasses import replace
from urllib.parse import quote_plus

from dagtest.fixtures.exchange import GZIP_MAGIC, Exchange, Headers, Reply, Sent, header, inflated, without
from dagtest.scrubbing.scrubber import Scrubber
from dagtest.scrubbing.secrets import REDACTED
from dagtest.services.http.matching import outline, plain_body, plain_url

_NOISE = re.compile(
    r"(?i)date|server|server-timing|connection|keep-alive|transfer-encoding|age|via|vary|alt-svc|expires|pragma|nel"
    r"|cache-control|report-to|reporting-endpoints|expect-ct|strict-transport-security|(referrer|permissions)-policy"
    r"|(cf|access-control|cross-origin|content-security|x-cache|x-amz-cf|x-envoy|x-b3)(-.*)?|traceparent"
    r"|.*(request|trace|correlation)-?id|x-(amz-id-2|frame-options|content-type-options|xss-protection|served-by"
    r"|timer|runtime|response-time|powered-by|cloud-trace-context)"
)
_CHECKSUM = re.compile(r"(?i)content-md5|(content-)?digest|x-amz-crc32|x-amz-checksum-.*|x-goog-hash")
_COUNTER = re.compile(r"(?i).*rate-?limit.*")
_CLIENT_ID = re.compile(rb'(?i)((?:^|[?&])client_?id=|"client_?id":\s*")[^&"]+')


def clean_request(request: Sent, scrubber: Scrubber, *, learn: bool = False) -> Sent:
    scrubber.headers(request.headers if learn else [], learn=True)
    body = scrubber.body(plain_body(request.body), request.headers, learn=learn) if request.body else request.body
    return Sent(request.method, scrubber.text(plain_url(request.url), learn=learn), [], body)


def clean_reply(request: Sent, reply: Reply, scrubber: Scrubber, *, learn: bool = False) -> Reply:
    headers = _dropping(reply.headers, _NOISE)
    if request.method != "HEAD":
        headers = without(headers, "content-length")
    coding = header(headers, "content-encoding").lower()
    plain = inflated(reply.body, coding) or reply.body
    body = scrubber.body(plain, headers, learn=learn)
    if body != plain:
        headers = _dropping(headers, _CHECKSUM)
    # A client that unpacks by itself never sees the packed bytes. The others do, and must get the very same ones.
    is_urllib = "urllib/" in header(request.headers, "user-agent")
    unpacks = coding in header(request.headers, "accept-encoding") and not is_urllib
    if body == plain and (not unpacks or plain.startswith(GZIP_MAGIC)):
        body = reply.body
    elif plain != reply.body:
        headers = _dropping(headers, _CHECKSUM)
        if coding != "gzip" or body.startswith(GZIP_MAGIC):
            headers = without(headers, "content-encoding")
    return Reply(reply.status, scrubber.text(reply.reason), scrubber.headers(headers, learn=learn), body, reply.error)


def tidy(traffic: list[tuple[Exchange, Scrubber]]) -> list[Exchange]:
    """Scrubbed, sorted by request, and with identical polls folded."""
    queues: dict[str, list[Exchange]] = {}
    for exchange, scrubber in traffic:
        request = _with_blanks(clean_request(exchange.request, scrubber), scrubber)
        reply = clean_reply(exchange.request, exchange.reply, scrubber)
        queue = queues.setdefault(outline(request), [])
        if queue and _gist(queue[-1].reply) == _gist(reply):
            queue[-1].times += 1
        else:
            queue.append(Exchange(request, reply))
    for queue in queues.values():
        queue[-1].times = 1  # The last reply repeats anyway.
    return [exchange for key in sorted(queues, key=_reading_order) for exchange in queues[key]]


def _with_blanks(request: Sent, scrubber: Scrubber) -> Sent:
    """Blanks a field whose whole value is a login or a short password: the placeholder that replays will differ."""
    fields = [(r"(?i:user|login|mail|client|account|id)\w{0,8}", login) for login in scrubber.logins if login]
    fields += [("", secret) for secret in scrubber.weak if len(secret) >= 4]

    def blank(data: bytes) -> bytes:
        for name, value in fields:
            spelt = f"{re.escape(value)}|{re.escape(quote_plus(value))}"
            pattern = rf'({name}(?:=|":\s?"|>|"\r\n\r\n))(?:{spelt})(?=[&"<\r]|$)'
            data = re.sub(pattern.encode(), rb"\1" + REDACTED.encode(), data)
        return _CLIENT_ID.sub(rb"\1" + REDACTED.encode(), data)

    return Sent(request.method, blank(request.url.encode()).decode(), [], blank(request.body or b"") or None)


def _dropping(headers: Headers, names: re.Pattern[str]) -> Headers:
    return [(name, value) for name, value in headers if not names.fullmatch(name)]


def _gist(reply: Reply) -> Reply:
    return replace(reply, headers=_dropping(reply.headers, _COUNTER))


def _reading_order(key: str) -> tuple[str, str]:
    """By URL, with page 2 before page 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), key.partition(" ")[2]), key
