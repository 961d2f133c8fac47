"""Which names and shapes mark a secret, and the spellings in which a known secret turns up."""

import base64
import functools
import re
from html.entities import codepoint2name

REDACTED = "REDACTED"
_SOME_SECRET = "inner secrets"  # The name that a value inherits from a telling one further out.

# Names are compared in lower case and without separators, so X-Api-Key, api_key and apiKey are one.
_WORDS = "password|passwd|passphrase|secret|token|credentials?|authorization|cookie|jwt|apikey|privatekey"
_SECRET = re.compile(
    rf"(?:{_WORDS}|signature|(?:access|secret|auth|subscription|signing|encryption|fernet)key|accesskeyid|codeverifier"
    r"|connectionstring|secret(?:string|binary|value)|(?:password|token)(?:hash|value|confirmation)|pwd)\d*$"
    r"|^(?:pw|otp|x?[cx]srf|bearer)$"
)
# In rows of data these are mostly ids and flags.
_DOUBTFUL = re.compile(
    r"(?:(?:account|licen[sc]e|app|application|client|consumer|master|shared|session|service|developer|admin|write)key"
    r"|sess(?:ion)?id|assertion|samlresponse|auth|authentication)$|^(?:db|user)?pass$|^appid$"
)
_CURSOR = re.compile(
    r"(?:page|paging|pagination|next|prev|previous|continuation|continue|cursor|sync|delta|skip|scroll|resume"
    r"|forward|backward|start|starting|idempotency|request)token$"
)
_SECRET_SETTING = re.compile(
    rf"{_WORDS}|webhook|serviceaccount|keyfiledict|(?:key|.keys|dsns?|creds)$|^(?:gh|github|gitlab)?pat$"
)
_ORDINARY_SETTING = re.compile(
    r"(?:(?<!webhook)(?:ur[il]|endpoint|path)|type|name|id|file|prefix|header|method|backend|arn|ttl|expiry|seconds|tokeni[sz]er"
    r"|(?:s3|gcs|object|bucket|file|partition|sort|primary|foreign|unique|project|cache|xcom|public|host|join|merge)keys?)$"
)
# Words that tell about a secret, or about the account that it opens.
_DESCRIPTIVE = re.compile(
    r"(?:type|kind|name|label|title|description|id|uuid|arn|ur[il]|href|endpoint|domain|host|hostname|server|port|path"
    r"|file|user|username|login|email|owner|account|project|tenant|region|location|bucket|database|db|dbname|schema"
    r"|table|warehouse|role|scope|permission|audience|issuer|provider|method|mode|algorithm|format|version|env"
    r"|environment|channel|statu|state|symbol|address|currency|amount|count|text|at|on|date|time|created|updated"
    r"|expire|expiry|expiration|in|ttl|second|timeout)s?"
)
_DATE_OR_ADDRESS = re.compile(r"\d{4}-\d\d-\d\d(?:[T_].*)?$|\w+://|/\w+/|[\w.+-]+@[\w-]+\.\w|[\d.,:eE+-]+$")
_COMMON_WORDS = {"password", "postgres", "username", "database", "localhost", "redacted", "default", "airflow"}

SHAPES = re.compile(
    r"(?<![\w-])(?:eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+|gh[pousr]_\w{30,}|github_pat_\w{30,}|xox[abprs]-[\w-]{10,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|[sr]k_live_\w{16,})"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=discord\.com/api/webhooks/)[\w/-]+"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[^-]|-(?!-)|(?!))*+-----END [A-Z ]{0,20}PRIVATE KEY-----"
)


def _bare(name: str) -> str:
    return re.sub(r"%[0-9a-f]{2}|[^a-z0-9]", "", name.lower())


@functools.lru_cache(maxsize=4096)
def _marks(name: str) -> tuple[bool, bool, bool]:
    """Whether the name is certain, is doubtful, or is only a hint: a plural, or a word such as `refresh`."""
    bare = _bare(name)
    certain, plural = (
        bool(_SECRET.search(each) and not _CURSOR.search(each)) for each in (bare, bare.removesuffix("s"))
    )
    outer, _, inner = re.sub("(?i)%5B", "[", name).rpartition("[")  # As forms nest: api_keys[prod].
    is_nested = (
        bool(outer)
        and is_telling(outer)
        and name_inside(outer, re.sub(r"(?i)%5D|\]", "", inner)) in (outer, _SOME_SECRET)
    )
    return certain, bool(_DOUBTFUL.search(bare)), plural or is_nested or bare in ("refresh", "access", "creds")


@functools.lru_cache(maxsize=4096)
def name_inside(outer: str, key: str, is_setting: bool = False) -> str:
    """The name to judge a value by, which stands under `key` inside something called `outer`."""
    if key.lower() == "value":
        return outer
    if not (is_telling(outer) or (is_setting and is_secret_setting(outer))) or _marks(key)[0]:
        return key
    last_word = "".join(re.findall("[A-Z]?[a-z]+|[A-Z]+", key)[-1:]).lower()
    is_hook_url = "webhook" in _bare(outer) and last_word in ("url", "uri", "endpoint", "path")
    if (_DESCRIPTIVE.fullmatch(last_word) and not is_hook_url) or _CURSOR.search(_bare(key)):
        return key
    return outer if re.search("webhook|(?:key|token|password|secret)s$", _bare(outer)) else _SOME_SECRET


def is_telling(name: str) -> bool:
    """Whether what stands under this name, at any depth, may be a secret."""
    return any(_marks(name))


def is_secret_field(name: str, value: str | None = None) -> bool:
    """Whether a field holds a secret. A paging token is none. Give the `value` where ordinary data is the rule."""
    certain, doubtful, hint = _marks(name)
    if hint and value and not certain:
        is_phrase = re.search(r"\s", value) or (name == "access" and re.fullmatch(r"(?:[a-z_-]+|[A-Z_-]+)", value))
        return looks_random(value, shortest=7) and not (is_phrase or _DATE_OR_ADDRESS.match(value))
    return certain or (doubtful and (value is None or bool(re.fullmatch(r"(?![\da-f-]{36}$)\S{16,}", value))))


def is_secret_setting(name: str, value: str | None = None) -> bool:
    """Whether a variable or a connection's extra holds a secret. Their names are freer: `stripe_key`, `token_prod`."""
    bare = _bare(name)
    if value and name == _SOME_SECRET and value.isalpha() and is_wordlike(value):
        return False  # Credentials also name their driver, say.
    if value and bare.endswith("keys") and not is_telling(name):  # They may as well be columns or files.
        is_ordinary = _ORDINARY_SETTING.search(bare) or is_wordlike(value) or re.search(r"\s|\.\w{2,7}$|/$", value)
        return looks_random(value) and not is_ordinary
    return is_secret_field(name) or bool(_SECRET_SETTING.search(bare) and not _ORDINARY_SETTING.search(bare))


def looks_random(value: str, shortest: int = 8) -> bool:
    return len(value) >= 16 or (len(value) >= shortest and any(map(str.isdigit, value)) and not value.isdigit())


def could_be_token(value: str) -> bool:
    """Whether what stood under a secret's name is more than a word or a phrase."""
    return " " not in value and not (value.isalpha() and len(value) < 12)


def is_distinctive(secret: str) -> bool:
    """Whether `secret` is unlikely to turn up in ordinary data by chance."""
    if secret.isalpha() or secret.isdigit():
        return len(secret) >= 8 and secret.lower() not in _COMMON_WORDS
    return len(secret) >= 6


def is_wordlike(secret: str) -> bool:
    """Whether it reads like a name that people give: warehouse, shop_etl, Sales2024."""
    return bool(re.fullmatch(r"[A-Z]?[a-z]{2,15}(?:[_.-][a-z]{1,15}){0,3}[_-]?\d{0,4}", secret))


def webhook_parts(name: str, url: str) -> list[str]:
    """What is secret in a URL that is its own password: its path, and each random step of that."""
    path = re.sub(r"^(?:\w+://)?[^/]*/?|[?#].*", "", url).strip("/")
    if re.search(r"(?i)hook|slack|teams|discord|telegram|alert|notif|ping\b", f"{name} {url}"):
        steps = [step for step in path.split("/") if looks_random(step) and not _DATE_OR_ADDRESS.match(step)]
        steps = [step for step in steps if len(step) >= 16 or not is_wordlike(step)]
        return [path, *steps] if steps else []
    return []


def is_basic_auth(value: str) -> bool:
    try:
        return ":" in base64.b64decode(value, validate=True).decode()
    except ValueError:
        return False


def encodings(secret: str) -> set[str]:
    """`secret` as it reads in bytes taken for Latin-1, in hex, and inside base64 at each of the three alignments."""
    raw = secret.encode(errors="replace")
    found = {secret, raw.decode("latin-1"), raw.hex()}
    for shift in range(3):
        encoded = base64.b64encode(bytes(shift) + raw).decode()
        found.add(encoded[(0, 2, 3)[shift] : (shift + len(raw)) * 4 // 3])
    return found | {form.replace("+", "-").replace("/", "_") for form in found - {secret}}


@functools.lru_cache(maxsize=1024)
def spellings(secret: str, whole_word: bool) -> re.Pattern[str]:
    """Matches `secret` with any of its characters escaped as URLs, JSON, Python or XML do it."""
    pattern = "".join(char if char.isascii() and char.isalnum() else _escapes(char) for char in secret)
    if whole_word:  # An escape such as %3D or \n is no part of a word.
        pattern = rf"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-Fa-f]{{2}})|(?<=\\[nrt])){pattern}(?![A-Za-z0-9])"
    return re.compile(pattern)


def _escapes(char: str) -> str:
    utf8, utf16 = char.encode(errors="replace"), char.encode("utf-16-be", "replace")
    named = {" ": r"\+", "\n": r"\\{1,4}n", "\r": r"\\{1,4}r", "\t": r"\\{1,4}t", "'": "&apos;"}
    forms = [
        "".join(f"%(?:25)?{byte:02x}" for byte in utf8),
        "".join(rf"\\{{1,4}}x{byte:02x}" for byte in utf8),
        "".join(rf"\\{{1,4}}u{unit}" for unit in utf16.hex(" ", 2).split()),
        f"&#0*{ord(char)};|&#x0*{ord(char):x};|&{codepoint2name.get(ord(char), '#')};",
        *([named[char]] if char in named else []),
    ]
    return rf"(?:(?i:{'|'.join(forms)})|\\{{0,7}}{re.escape(char)})"
