"""Catches Slack messages in place of sending them, from the Web API and from webhooks."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from dagtest.fixtures.exchange import Reply, Sent
from dagtest.patching import mends
from dagtest.sandbox.guard import note_effect
from dagtest.services.service import Connection, Service, refusal

_MESSAGES = ("chat.postMessage", "chat.postEphemeral", "chat.meMessage", "chat.scheduleMessage", "chat.update")
_UPLOAD_URL = "https://files.slack.com/upload/v1/stand-in"


class Slack(Service):
    def start(self) -> None:
        self._listings = 0
        Slack._channel_id.apply_on_import(self)

    def answer(self, request: Sent) -> Reply | None:
        url = urlsplit(request.url)
        hook = next((each.conn_id for each in self.connections if _webhook(each) == _bare(request.url)), None)
        if hook or url.hostname == "hooks.slack.com":
            fields = _fields(request)
            was_sent = _send(fields.get("channel") or hook or "webhook", fields)
            return Reply(200, "OK", [], b"ok") if was_sent else Reply(400, "Bad Request", [], b"no_text")
        if request.url == _UPLOAD_URL:
            return Reply(200, "OK", [], b"OK")
        bases = ["https://slack.com/api/", "https://www.slack.com/api/"]
        if request.url.startswith((*bases, *filter(None, (each.extra.get("base_url") for each in self.connections)))):
            result = self._call(url.path.rpartition("/")[2], _fields(request))
            body = json.dumps({"ok": "error" not in result} | result).encode()
            return Reply(200, "OK", [("Content-Type", "application/json; charset=utf-8")], body)
        return None

    def _call(self, method: str, fields: dict[str, Any]) -> dict[str, Any]:
        if method in _MESSAGES:
            if not (channel := fields.get("channel")):
                return {"error": "channel_not_found"}
            sent = {"channel": channel, "ts": "1700000000.000100", "message": {"text": fields.get("text", "")}}
            return sent if _send(channel, fields) else {"error": "no_text"}
        if method == "files.getUploadURLExternal":
            return {"upload_url": _UPLOAD_URL, "file_id": fields.get("filename")}
        if method == "files.completeUploadExternal":
            channel, files = fields.get("channel_id") or fields.get("channels", ""), fields["files"]
            names = [each["id"] for each in files]
            note_effect("slack", "send", channel, text=fields.get("initial_comment", ""), files=names)
            return {"files": files}
        if method == "conversations.list":
            self._listings += 1
            return {"channels": []}
        if method in ("auth.test", "api.test"):
            return {}
        raise refusal(
            f"The slack stand-in only takes messages and files, not {method}. Record its reply, or use `stubs`."
        )

    @mends("airflow.providers.slack.hooks.slack:SlackHook.get_channel_id")
    def _channel_id(self, look_up: Callable[..., str], hook: Any, channel_name: str) -> str:
        """In the stand-in every channel exists, and its name is its id."""
        before = self._listings
        try:
            return look_up(hook, channel_name)
        except LookupError:
            if self._listings == before:
                raise
            return f"#{channel_name}"


def _webhook(connection: Connection) -> str:
    """A webhook's password is its whole address, or the end of it."""
    base, token = connection.host or "hooks.slack.com/services", connection.password or ""
    return _bare(token) if "://" in token else f"{_bare(base)}/{_bare(token)}"


def _bare(address: str) -> str:
    return address.strip().rpartition("://")[2].strip("/")


def _fields(request: Sent) -> dict[str, Any]:
    """A call's arguments, which come as JSON, as a form or in the query."""
    body = (request.body or b"").decode(errors="replace")
    fields: dict[str, Any] = dict(parse_qsl(urlsplit(request.url).query))
    with suppress(ValueError):
        fields |= json.loads(body) if body.lstrip().startswith("{") else dict(parse_qsl(body))
    for name in ("blocks", "attachments", "files", "payload"):
        with suppress(KeyError, TypeError, ValueError):
            fields[name] = json.loads(fields[name])
    return fields | fields.pop("payload", {})


def _send(channel: str, fields: dict[str, Any]) -> bool:
    """False for an empty message, which Slack refuses."""
    layout = {name: fields[name] for name in ("blocks", "attachments") if fields.get(name)}
    text = fields.get("text") or fields.get("markdown_text") or "\n".join(_texts(layout))
    if text or layout:
        note_effect("slack", "send", channel, text=text, **layout)
    return bool(text or layout)


def _texts(layout: Any) -> Iterator[str]:
    for name, value in layout.items() if isinstance(layout, dict) else enumerate(layout):
        if isinstance(value, dict | list):
            yield from _texts(value)
        elif name == "text" and value:
            yield str(value)
