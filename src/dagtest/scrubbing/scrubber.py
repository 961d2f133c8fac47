"""Takes secrets out of text, data and bodies: by the values that it knows, and by the names of fields."""

import contextlib
import gzip
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote, unquote_plus, urlsplit

from dagtest.fixtures.exchange import Headers, as_text, charset, inflated
from dagtest.scrubbing import secrets
from dagtest.scrubbing.secrets import REDACTED, could_be_token, is_secret_field, is_secret_setting, looks_random

_NAME = r"(?<![\w.%-])(?P<name>[A-Za-z_][\w.%\[\]-]{0,80}+)"
# Before Python 3.11.5, a possessive group with a lookahead in it misses matches, unless it ends in `|(?!)`.
_QUOTED = r"""(?P<quote>\\?["'])(?P<value>(?:(?!(?P=quote))(?:\\.|[^\\\n])|(?!)){1,8192}+)(?P=quote)"""
_QUERY_FIELD = re.compile(rf"""(?:[?&#]|&amp;|\A(?=\S*\Z)){_NAME}=(?P<value>[^\s&#"'<>\\?]*[^\s&#"'<>\\?),.:;])""")
# Each finds a name and a value. The name decides whether the value is a secret.
_FIELDS = [
    re.compile(rf"""{_NAME}(?:\\?["'])?\s{{0,8}}[:=]\s{{0,8}}b?(?={_QUOTED})"""),
    re.compile(r"<(?P<name>[\w:.-]{1,80})(?: [^<>]{0,200})?>(?:<!\[CDATA\[)?(?P<value>[^<>]+?)(?:\]\]>)?</(?P=name)>"),
    re.compile(rf"""\bname=["'](?P<name>[^"'<>]{{1,80}})["'][^<>]{{0,200}}?\b(?:value|content)={_QUOTED}"""),
    re.compile(r'\bname="(?P<name>[^"]{1,80})"\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n(?P<value>[^\r\n]+)'),
    re.compile(r"""(?i)\b(?P<name>authorization|cookie): (?P<value>(?:\w+ (?=\S{8})|[\w.-]+=)[^\r\n"'\\]+)"""),
]
# In prose and source code a name proves little ("token: expired", "token=conn.password"), so the value counts too.
_LOOSE_NAME = re.compile(rf"{_NAME}(?P<sign>=|: ?| = )")
_LOOSE_VALUE = re.compile(r"""(?P<value>[^\s&;,"'<>(){}\[\]\\]{1,4096}+)(?![(\[])""")
_CREDENTIALS = re.compile(r"(?i)\b(?P<name>bearer|basic) (?![a-z_]+=\")(?P<value>[\w.~+/=-]{4,})")
_USERINFO = re.compile(r"""://(?:(?P<name>[^\s/:@"']*+):)?(?P<value>[^\s/?#"'<>]+)@""")
# Data as Python prints it, and XML: where something opens under a name, and the pieces that follow.
_OPENING = re.compile(
    r"""["'](?P<name>[\w.-]{1,80})["']: ?[\[{(]|<(?P<tag>[\w:.-]{1,80})(?: [^<>]{0,200})?>\s*(?=<\w)"""
)
_PIECE = re.compile(
    rf"{_QUOTED}(?P<colon>:)?|(?P<opens>[\[{{(])|(?P<closes>[\]}})]|</[^<>]{{1,80}}>)"
    r"|<(?P<tag>[\w:.-]{1,80})(?: [^<>]{0,200})?(?<!/)>(?P<content>[^<>]*)"
)
_HOOK_URL = re.compile(r"(?i)https?://\S*hook\S*")
_NAMED_IN_A_MESSAGE = re.compile(r"\b(?:[Tt]ask|DAG) '([\w.-]+)'")
_JSON_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*+:)?|[\[\]{}]|-?\d[\d.eE+-]*+')


class Scrubber:
    def __init__(self) -> None:
        self.logins: set[str] = set()
        self.weak: set[str] = set()  # Secrets that are too short or too plain to be looked for in any text.
        self.names: set[str] = (
            set()
        )  # Of DAGs, tasks, files and hosts. They stay readable if a password is a word in one.
        self._known: set[str] = set()
        # Every spelling of a secret holds its longest run of letters and digits. The run's end is the key.
        self._by_anchor: dict[str, dict[str, str]] = {}

    @classmethod
    def from_environ(cls, env: Mapping[str, str]) -> "Scrubber":
        scrubber = cls()
        scrubber.learn_environ(env)
        return scrubber

    def learn_environ(self, env: Mapping[str, str]) -> None:
        for name in env:
            if name.startswith("AIRFLOW_CONN_"):
                self.learn_connection(env[name], name.removeprefix("AIRFLOW_CONN_"))
            elif name.startswith("AIRFLOW_VAR_"):
                self.learn_setting(name.removeprefix("AIRFLOW_VAR_"), env[name])

    def learn(self, secret: str) -> None:
        """From now on, scrub this value wherever it shows up, unless it could well be ordinary data."""
        secret = secret.strip()
        if secret in self._known or REDACTED in secret or not secrets.is_distinctive(secret):
            return
        self._known.add(secret)
        for form in secrets.encodings(secret):
            anchor = max(re.findall("[A-Za-z0-9]+", form), key=len, default="")
            self._by_anchor.setdefault(anchor[-5:] if anchor[4:] else "", {})[form] = anchor
        if credentials := _CREDENTIALS.fullmatch(secret) or re.fullmatch(r"(?i)token (?P<value>\S+)", secret):
            self.learn(credentials["value"])
        for line in re.findall(r"(?m)^\S{32,}$", secret):  # pytest shows a key's lines one by one.
            self.learn(line)

    def learn_connection(self, value: str, conn_id: str = "") -> None:
        fields = connection_fields(value)
        login, password = str(fields.get("login") or ""), str(fields.get("password") or "")
        self.logins.add(login)
        self.learn_setting("password", password)
        if password and login:
            self.learn(f"{login}:{password}")
        elif len(login) >= 20 and login.isidentifier():  # Some services take the API key as the login.
            self.learn(login)
        host = str(fields.get("host") or "")
        self.names.add(re.sub(r"^(?:\w+://)?(?:[^/@]*@)?|[:/].*", "", host))
        for part in secrets.webhook_parts(
            f"{conn_id} {fields.get('conn_type')}", f"{host}/{fields.get('schema') or ''}"
        ):
            self.learn(part)
        self.learn_setting("", [host, fields.get("extra")])

    def learn_setting(self, name: str, value: object) -> None:
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, dict):
            for key, item in value.items():
                self.learn_setting(secrets.name_inside(name, key, is_setting=True), item)
        elif isinstance(value, list):
            for item in value:
                self.learn_setting(name, item)
        elif isinstance(value, str | int) and (
            is_secret_setting(name, str(value)) or is_secret_field(name, str(value))
        ):
            # Of a secret URL, such as a webhook's, the host stays readable.
            self.learn(re.sub(r"^https?://[^/@]+/", "", str(value)))
            self._found_spans(str(value), learn=True)
            if is_secret_field(name, "") and (str(value) not in self._known or secrets.is_wordlike(str(value))):
                self.weak.add(str(value))
        elif isinstance(value, str):
            self._found_spans(value, learn=True)
        for part in secrets.webhook_parts("", value) if isinstance(value, str) and _HOOK_URL.fullmatch(value) else []:
            self.learn(part)

    def text(self, text: str, *, learn: bool = False) -> str:
        """`text` without its secrets. With `learn`, what is found by name is from then on known by value too."""
        return _redact(text, self._found_spans(text, learn) + self._known_spans(text))

    def _found_spans(self, text: str, learn: bool) -> list[tuple[int, int]]:
        """The secrets that their shape or their name gives away."""

        def hide(match: re.Match[str]) -> tuple[int, int]:
            is_telling = is_secret_field(match.groupdict().get("name") or "", "") and could_be_token(match["value"])
            if learn and (is_telling or looks_random(match["value"])):
                for spelling in (match["value"], unquote(match["value"]), unquote_plus(match["value"])):
                    self.learn(spelling)
            return match.span("value")

        spans = [match.span() for match in secrets.SHAPES.finditer(text)]
        if " " in text:
            spans += [hide(m) for m in _CREDENTIALS.finditer(text) if _is_credentials(*m.group("name", "value"))]
        if ":" in text or "=" in text or "<" in text:  # Most values in data have none, and so hold no field.
            fields = (match for field in _FIELDS for match in field.finditer(text))
            spans += [hide(m) for m in fields if is_secret_field(m["name"], m["value"])]
            spans += [hide(m) for m in _QUERY_FIELD.finditer(text) if _is_secret_in_query(m["name"], m["value"])]
            spans += [hide(m) for field in _LOOSE_NAME.finditer(text) if (m := _secret_in_prose(field))]
            spans += [hide(m) for m in _USERINFO.finditer(text) if m["name"] is not None or looks_random(m["value"])]
            for start, end in _nested_spans(text):
                spans.append((start, end))
                self.learn(text[start:end] * learn)
        return spans

    def shown(self, text: str) -> str:
        """For what pytest shows, where names prove nothing: without known secrets, whole or cut short."""
        spans = [match.span() for match in secrets.SHAPES.finditer(text)] + self._known_spans(text)
        marked = re.sub(r"(?m)^(E? *)  [-+] ", r"\1 ...", text)  # A diff leaves out the start that both sides have.
        for secret in self._known if "..." in marked else ():
            for form in {secret, repr(secret)[1:-1]}:
                ends = [(len(text) - end, len(text) - start) for start, end in _cut_starts(marked[::-1], form[::-1])]
                spans += self._outside_names(text, secret, [*_cut_starts(marked, form), *ends])
        return _redact(text, spans)

    def data(self, data: Any, name: str = "") -> Any:
        """A copy of nested, JSON-like `data` without its secrets."""
        if isinstance(data, Mapping):
            return {self.data(key): self.data(item, secrets.name_inside(name, str(key))) for key, item in data.items()}
        if isinstance(data, list | tuple):
            items = [self.data(item, name) for item in data]
            return items if isinstance(data, list) else tuple(items)
        if isinstance(data, bytes):
            return self.body(data, [])
        if isinstance(data, str):
            return REDACTED if data and is_secret_field(name, data) else self.text(data)
        return REDACTED if type(data) is int and self._is_secret_number(name, str(data)) else data

    def headers(self, headers: Headers, *, learn: bool = False) -> Headers:
        return [(name, self._header(name, value, learn)) for name, value in headers]

    def body(self, body: bytes, headers: Headers, *, learn: bool = False) -> bytes:
        """`body` with its secrets replaced, and every other byte as it was."""
        if (plain := inflated(body)) is not None:
            clean = self.body(plain, headers, learn=learn)
            return body if clean == plain else gzip.compress(clean, mtime=0)
        encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(body[:2]) or charset(headers)
        if (text := as_text(body, encoding)) is None:
            text, encoding = body.decode("latin-1"), "latin-1"
            if re.search("[\0-\x08]", text):  # In binary data, names count only in stretches of text.
                text = re.sub(r"[\t\r\n -~]{24,}", lambda stretch: self.text(stretch[0], learn=learn), text)
                return _redact(text, self._known_spans(text)).encode(encoding)
        return (self._json(text, learn) if _is_json(text) else self.text(text, learn=learn)).encode(encoding)

    def _header(self, name: str, value: str, learn: bool) -> str:
        if name.lower() in ("cookie", "set-cookie"):
            for cookie in value.split(";")[: None if name.lower() == "cookie" else 1] if learn else ():
                if looks_random(content := cookie.partition("=")[2].strip('" '), shortest=10):
                    self.learn(unquote(content))
            return self.text(re.sub(r"^([^=;]*=)?[^;]+", rf"\1{REDACTED}", value))
        if not (is_secret_field(name) or re.search(r"(?i)^x-.*(?<!idempotency)-key$|-signature-", name)):
            return self.text(value, learn=learn)
        if learn and could_be_token(content := value.rpartition(" ")[2]):
            self.learn(content)
        return REDACTED

    def _json(self, text: str, learn: bool) -> str:
        """Works token by token, so that spacing, order and the spelling of numbers survive."""
        names = [""]  # For each open bracket, the name under which its values stand.
        label = ""  # As in {"name": "password", "value": ...}.

        def scrub(match: re.Match[str]) -> str:
            nonlocal label
            token = match["string"] or match[0]
            if token in "[{":
                names.append(names[-1])
            elif token in "]}":
                names[1:], label = names[1:-1], ""
            elif not match["string"]:
                return f'"{REDACTED}"' if self._is_secret_number(names[-1], token) else token
            else:
                value = json.loads(token, strict=False) if "\\" in token else token[1:-1]
                if match["colon"]:
                    outer = label if secrets.is_telling(label) and value.lower() == "value" else "".join(names[-2:-1])
                    names[-1] = secrets.name_inside(outer, value)
                elif names[-1].lower() in ("name", "key"):
                    label = value
                elif value and is_secret_field(names[-1], value):
                    if learn and could_be_token(value):
                        self.learn(value)
                    return f'"{REDACTED}"'
                if (clean := self.text(value, learn=learn)) != value:
                    return json.dumps(clean, ensure_ascii=token.isascii()) + (match["colon"] or "")
            return match[0]

        return _JSON_TOKEN.sub(scrub, text)

    def _is_secret_number(self, name: str, digits: str) -> bool:
        return digits in self._known or (len(digits) >= 4 and is_secret_field(name, ""))

    def _known_spans(self, text: str) -> list[tuple[int, int]]:
        # A long recording can issue thousands of tokens: then it is the text that is looked up, piece by piece.
        many = len(self._by_anchor) > len(text) or len(self._by_anchor) > 500
        keys = self._by_anchor.keys() & {"", *(text[at : at + 5] for at in range(len(text)))} if many else None
        spans = []
        for key in list(self._by_anchor) if keys is None else keys:
            for form, anchor in list(self._by_anchor[key].items()):
                if anchor not in text:
                    continue
                whole_word = form in self._known and len(form) < (12 if form.isalpha() or form.isdigit() else 8)
                if not whole_word and text.count(anchor) == text.count(form):  # Spares compiling a pattern.
                    found = [(at, at + len(form)) for at in _places(text, form)]
                else:
                    found = [match.span() for match in secrets.spellings(form, whole_word).finditer(text)]
                spans += self._outside_names(text, form, found)
        return spans

    def _outside_names(self, text: str, secret: str, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Blanking a word in a name that everyone can read garbles the text, and gives the password away."""
        if not spans or not secrets.is_wordlike(secret):
            return spans
        names = {name for name in (*self.names, *_NAMED_IN_A_MESSAGE.findall(text)) if secret in name}
        public = [(at, at + len(name)) for name in names for at in _places(text, name)]
        if secret.isalpha():  # As in load_warehouse, warehouse-db and warehouse.py.
            public += [m.span() for m in re.finditer(rf"(?<=[A-Za-z][_.-]){secret}|{secret}(?=[_.-][A-Za-z])", text)]
        kept = {at for start, end in public for at in range(start, end)}
        return [(start, end) for start, end in spans if not kept.issuperset(range(start, end))]


def _places(text: str, part: str) -> Iterator[int]:
    at = -1
    while (at := text.find(part, at + 1)) >= 0:
        yield at


def _cut_starts(text: str, secret: str) -> Iterator[tuple[int, int]]:
    """Where `text` has the start of `secret`, and then three dots. A plain word, as in "test-token", is no proof."""
    words = re.findall(r"\b[a-z]{4,11}\b", secret.replace("_", " "))
    for start in _places(text, secret[:4]):
        if (end := text.find("...", start + 4, start + len(secret) + 3)) > 0 and secret.startswith(text[start:end]):
            yield from [(start, end)] * (text[start:end] not in words)


def _nested_spans(text: str) -> Iterator[tuple[int, int]]:
    """The secrets that stand deeper under a telling name."""
    done = 0
    for opening in _OPENING.finditer(text):
        names = [opening["name"] or opening["tag"]] * 2  # For each open bracket, its own name and its last key's.
        for piece in (
            _PIECE.finditer(text, opening.end()) if opening.end() > done and secrets.is_telling(names[0]) else ()
        ):
            done, value = piece.end(), "content" if piece["tag"] else "value"
            if piece["colon"]:
                names[-1] = secrets.name_inside(names[-2], piece["value"])
            elif piece["opens"] or piece["tag"]:
                names += [secrets.name_inside(names[-1], piece["tag"] or "value")] * 2
            elif piece["closes"] and not (names := names[:-2]):
                break
            if (
                piece[value]
                and piece[value].strip()
                and not piece["colon"]
                and is_secret_field(names[-1], piece[value])
            ):
                yield piece.span(value)


def connection_fields(value: str) -> dict[str, Any]:
    """The fields of a connection in either of the forms that AIRFLOW_CONN_* takes."""
    try:
        if value.lstrip().startswith("{"):
            return json.loads(value)
        url = urlsplit(re.sub(r"^[\w+-]+://((?:[^/@]*@)?)\w+://", r"//\1", value).replace("_", "%5F"))
        host = unquote(url.hostname or "")
        login, password = unquote(url.username or ""), unquote(url.password or "")
        port = url.netloc.rpartition("@")[2].rpartition("]")[2].partition(":")[2]
        fields = {"host": host, "port": port, "schema": unquote(url.path[1:]), "login": login, "password": password}
        return fields | {"conn_type": value.partition(":")[0], "extra": dict(parse_qsl(url.query))}
    except ValueError:
        return {"password": value}  # Airflow cannot read it either, and may quote it in saying so.


def _is_json(text: str) -> bool:
    """Whether `text` starts with a whole JSON object or list, and any more lines are the same."""
    if not (text := text.lstrip("\ufeff \t\r\n")).startswith(("{", "[")):
        return False
    for documents in ([text], filter(str.strip, text.split("\n"))):
        with contextlib.suppress(ValueError, RecursionError):
            return all(isinstance(json.loads(document, strict=False), dict | list) for document in documents)
    return False


def _is_secret_in_query(name: str, value: str) -> bool:
    is_named = is_secret_field(name) or is_secret_field(name, value) or name.lower() in ("key", "sig")
    return is_named or (name.lower() == "code" and looks_random(value))


def _is_credentials(scheme: str, value: str) -> bool:
    return secrets.is_basic_auth(value) if scheme.lower() == "basic" else looks_random(value, shortest=6)


def _secret_in_prose(field: re.Match[str]) -> re.Match[str] | None:
    found = _LOOSE_VALUE.match(field.string, field.end()) if is_secret_field(field["name"]) else None
    if not found or not (value := found["value"]).strip("*."):
        return None
    is_code = value in (field["name"], "None") or re.fullmatch(r"[A-Za-z]*+([._][A-Za-z]*+)+", value)
    return found if not is_code and (field["sign"] == "=" or looks_random(value, shortest=6)) else None


def _redact(text: str, spans: list[tuple[int, int]]) -> str:
    """Spans may overlap, as when one secret holds another."""
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*parts, text[done:]])
