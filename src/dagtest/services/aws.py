"""AWS, answered by moto in this process. It gets each request from the HTTP service, so it needs no socket."""

import contextvars
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC
from typing import Any
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit
from xml.etree import ElementTree

from dagtest.errors import DagtestError, did_you_mean
from dagtest.fixtures.exchange import Reply, Sent, header, without
from dagtest.patching import mends, speeds_up
from dagtest.sandbox.guard import current_guard, note_effect
from dagtest.sandbox.own_work import unguarded
from dagtest.services.files import as_bytes, engine, files_in
from dagtest.services.service import Connection, Service, refusal

_ACCOUNT, _REGION = "123456789012", "us-east-1"
_KEYS = {"AWS_ACCESS_KEY_ID": "AKIADAGTESTSTANDIN00", "AWS_SECRET_ACCESS_KEY": "made-up-for-the-aws-stand-in"}
_SIGNED_FOR = re.compile(r"Credential=[^/]*/\d{8}/([^/]*)/([^/]+)/aws4_request")
_S3_HOST = re.compile(r"(?:(.+)\.)?s3(?:[.-](?!control)[\w-]+)*\.amazonaws\.com(?:\.cn)?")
_USERS_OWN_SERVERS = ("execute-api", "es", "aoss", "appsync", "neptune-db")  # Only a recording knows their replies.
# moto would run these in Docker, or report success with nothing done.
_SERVICES_THAT_RUN_CODE = (
    "lambda",
    "batch",
    "cloudformation",
    "emr-serverless",
    "textract",
    "rekognition",
    "timestream",
)
_RUNS_CODE = re.compile(
    r"(?!(Start|Run)(Instances|DB))(Start|Run|Invoke|Submit|Converse|Detect|(Batch)?Execute|AddJobFlowSteps|SendCommand"
    r"|ImportTable|Create\w+Job$)"
)
_READS = re.compile(r"(Batch)?(Get|List|Describe|Query|Scan|Receive|Filter|Search|Decrypt)")
_asked_of_moto = contextvars.ContextVar[list[str] | None]("asked_of_moto", default=None)


class Aws(Service):
    """One account for all connections. It is also what `services[conn_id]` gives."""

    def start(self) -> None:
        self._lock = threading.RLock()
        self._filled: set[str] = set()
        self._undated: list[Any] = []  # Objects from before the run, whose clock was not yet known.
        self._config: Any = None
        self._is_used = False
        _call_action.apply_on_import()
        _create_loader.apply_on_import({})
        _open_parquet.apply_on_import(self)

    def open(self, connection: Connection) -> "Aws":
        with self._s3():
            return self

    def write(self, path: str, content: str | bytes) -> None:
        with self._s3() as s3:
            self._put(s3, path, as_bytes(content))

    def read(self, path: str) -> bytes:
        bucket, _, key = path.removeprefix("s3://").partition("/")
        with self._s3() as s3:
            found = s3.buckets[bucket].keys.get(key) if bucket in s3.buckets else None
        if found is None or not hasattr(type(found), "value"):  # The latter is a mark of deletion.
            raise DagtestError(f"There is no object {path!r}. {did_you_mean(path, self._objects())}")
        return found.value

    def list(self, prefix: str = "") -> list[str]:
        return sorted(path for path in self._objects() if path.startswith(prefix.removeprefix("s3://")))

    def snapshot(self) -> dict[str, Any]:
        return {path: each.value for path, each in self._objects().items()} if self._is_used else {}

    def reset(self) -> None:
        if self._is_used and not (moto := sys.modules["moto.core.models"]).botocore_stubber.enabled:
            moto.BackendDict.reset()
            moto.reset_model_data()
        if self.connections:  # These keep the made-up credentials, which a live run must not get.
            if boto3 := sys.modules.get("boto3"):
                vars(boto3).update(DEFAULT_SESSION=None)
            if s3fs := sys.modules.get("s3fs"):
                s3fs.S3FileSystem.clear_instance_cache()
        self._filled, self._undated, self._is_used = set(), [], False

    def environment(self) -> dict[str, str | None]:
        """Made-up credentials in place of ~/.aws, unless the real AWS is allowed."""
        if (guard := current_guard()) and any(".amazonaws.com" in host for host in guard.allowed.names):
            return {}
        values: dict[str, str | None] = {"AWS_PROFILE": None, "AWS_DEFAULT_PROFILE": None}
        values |= {} if _KEYS.keys() <= os.environ.keys() else _KEYS
        values["AWS_DEFAULT_REGION"] = os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION", _REGION)
        values["AWS_CONFIG_FILE"] = values["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
        if profiles := {each.extra.get("profile_name") for each in self.connections} - {None, ""}:
            keys = "".join(f"{name.lower()} = {value}\n" for name, value in _KEYS.items())
            self._config = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
            self._config.write("".join(f"[{name}]\n{keys}" for name in profiles).encode())
            values["AWS_SHARED_CREDENTIALS_FILE"] = self._config.name
        return values

    def answer(self, request: Sent) -> Reply | None:
        url = urlsplit(request.url)
        if _asked_of_moto.get() is not None:
            raise refusal(f"The aws stand-in does not deliver to {url.hostname}. Give the task a result with `stubs`.")
        signed = _SIGNED_FOR.search(header(request.headers, "authorization") + unquote(url.query))
        is_anonymous = "botocore" in header(request.headers, "user-agent").lower() and _S3_HOST.fullmatch(url.netloc)
        if not (signed or is_anonymous or "AWSAccessKeyId=" in url.query):
            return None
        region, service = signed.groups() if signed else (_REGION, "s3")
        if service in _USERS_OWN_SERVERS:
            return None
        if not ((guard := current_guard()) or self._is_used or ".amazonaws.com" in url.netloc):
            return None  # The test's own call, perhaps to an allowed host.
        if guard and guard.is_forked:
            raise refusal("The aws stand-in cannot serve a forked process. Use threads, or give the task a stub.")
        if service == "s3" and "s3-control" not in url.netloc:
            return self._answer_s3(request, url, region)
        if not re.search(r"\.(amazonaws\.com(\.cn)?|api\.aws)$", url.hostname or "") or ".vpce." in url.netloc:
            url = url._replace(netloc=f"{service}.{region}.amazonaws.com")
        with self._s3():
            reply, operation = _ask_moto(service, request, url)
        if reply.status < 300 and service != "sts":
            is_sent, is_deleted = operation.startswith(("Send", "Publish")), operation.startswith("Delete")
            action = "read" if _READS.match(operation) else "send" if is_sent else "delete" if is_deleted else "write"
            note_effect(service, action, operation)
        elif re.search(rb"(?i)NotFound|NotExist|NonExistent|NoSuch|MessageRejected", reply.body):
            hint = rb"\g<0>[The aws stand-in starts empty: create this in the test.] "
            reply.body = re.sub(rb'"[Mm]essage": *"|<Message>', hint, reply.body, count=1)
        return reply

    def _answer_s3(self, request: Sent, url: SplitResult, region: str) -> Reply:
        # Whatever the endpoint and its style, moto gets the bucket as the start of the path.
        on_aws = _S3_HOST.fullmatch(host := url.hostname or "")
        own = (urlsplit(str(each.extra.get("endpoint_url"))).hostname for each in self.connections)
        in_host = (
            on_aws[1]
            if on_aws
            else next((host[: -len(end) - 1] for end in own if end and host.endswith(f".{end}")), "")
        )
        url = url._replace(netloc=f"s3.{region}.amazonaws.com", path=f"/{in_host}{url.path}" if in_host else url.path)
        bucket, _, key = unquote(url.path[1:]).partition("/")
        source = unquote(header(request.headers, "x-amz-copy-source").partition("?")[0]).removeprefix("/")
        with self._s3() as s3:
            if key or url.query or request.method != "PUT":  # Else it creates the bucket itself.
                for name in (bucket, source.partition("/")[0]):
                    _make_bucket(s3, name)
            reply, _ = _ask_moto("s3", request, url)
            if request.method not in ("GET", "HEAD"):
                _forget_listings()
            earlier = guard.caller().effects if (guard := current_guard()) else []
            for action, path in _s3_effects(request, reply, bucket, key, source):
                # One download is a HEAD and many GETs.
                if not (action == "read" and earlier and str(earlier[-1]) == f"s3 read {path}"):
                    note_effect("s3", action, path)
        return reply

    @contextmanager
    def _s3(self) -> Iterator[Any]:
        """moto's S3, with the fixtures in it. One thread has moto at a time."""
        with self._lock:
            backends = engine("moto.s3.models", "aws").s3_backends
            with unguarded():  # It is slow at first, which must not move the run's clock.
                s3, self._is_used = backends[_ACCOUNT]["aws"], True
            for connection in self.connections:
                if connection.conn_id not in self._filled:
                    for path, content in files_in(self.data_folder(connection)):
                        self._put(s3, path, content, f" in fixtures/data/{connection.conn_id}")
                    self._filled.add(connection.conn_id)
            while (now := self.surroundings.now()) and self._undated:
                self._undated.pop().last_modified = now.astimezone(UTC).replace(tzinfo=None)
            yield s3

    def _put(self, s3: Any, path: str, content: bytes, where: str = "") -> None:
        bucket, _, key = path.removeprefix("s3://").partition("/")
        if not (key and _make_bucket(s3, bucket)):
            raise refusal(f"An S3 path is bucket/key, with 3 to 63 characters in the bucket, not {path!r}{where}.")
        self._undated.append(s3.put_object(bucket, key, content))
        _forget_listings()

    def _objects(self) -> dict[str, Any]:
        with self._s3() as s3:
            found = ((name, key, bucket.keys[key]) for name, bucket in s3.buckets.items() for key in bucket.keys)
            return {f"{name}/{key}": each for name, key, each in found if hasattr(type(each), "value")}


def _forget_listings() -> None:
    """s3fs remembers them. In production each task has a process of its own, and would see this change."""
    for file_system in list(s3fs.S3FileSystem._cache.values()) if (s3fs := sys.modules.get("s3fs")) else []:
        file_system.invalidate_cache()


def _make_bucket(s3: Any, name: str) -> bool:
    """Every bucket exists, unless its name is not allowed."""
    with suppress(sys.modules["moto.s3.exceptions"].InvalidBucketName):
        return bool(name in s3.buckets or s3.create_bucket(name, _REGION))
    return False


def _s3_effects(request: Sent, reply: Reply, bucket: str, key: str, source: str) -> Iterator[tuple[str, str]]:
    query = parse_qs(urlsplit(request.url).query, keep_blank_values=True)
    path = f"{bucket}/{key or query.get('prefix', [''])[0]}".removesuffix("/" * (not key and "prefix" not in query))
    if request.method in ("GET", "HEAD"):
        yield "read", path
    elif reply.status >= 300:
        return
    elif "delete" in query:
        keys = ElementTree.fromstring(request.body or b"").iterfind(".//{*}Key")
        yield from (("delete", f"{bucket}/{each.text}") for each in keys)
    else:
        yield from [("read", source)] * bool(source)
        is_unfinished = "uploads" in query or ("uploadId" in query and request.method != "POST")
        if not is_unfinished:
            yield "delete" if request.method == "DELETE" and query.keys() <= {"versionId"} else "write", path


def _ask_moto(service: str, request: Sent, url: SplitResult) -> tuple[Reply, str]:
    """Its reply, and the name of the operation."""
    from botocore.awsrequest import AWSPreparedRequest, HeadersDict

    headers = HeadersDict(without(request.headers, "host", "transfer-encoding", "expect"))
    headers.setdefault("Authorization", "anonymous")  # Permissions are not checked.
    headers["x-moto-account-id"] = _ACCOUNT
    token = _asked_of_moto.set(asked := [service])
    try:
        prepared = AWSPreparedRequest(request.method, url.geturl(), headers, request.body, False)
        stubber = sys.modules["moto.core.models"].botocore_stubber
        found = None if service in _SERVICES_THAT_RUN_CODE else stubber.process_request(prepared)
        if not found or found[2] == "Not yet implemented":
            raise NotImplementedError
    except Exception as error:
        why = f" ({error!r})" * (not isinstance(error, NotImplementedError))
        extra = " pip install 'moto[all]' may add it." * isinstance(error, ImportError)
        advice = "Give the task a result with `stubs`, or record the reply."
        raise refusal(f"The aws stand-in cannot do {' '.join(asked)}{why}.{extra} {advice}") from error
    finally:
        _asked_of_moto.reset(token)
    status, given, body = found
    pairs = without([(name, str(value)) for name, value in given.items()], "status")
    return Reply(status, "", pairs, as_bytes(body or b"")), asked[-1]


@mends("moto.core.responses:BaseResponse.call_action")
def _call_action(call: Callable[[Any], Any], response: Any) -> Any:
    """moto reports success for queries and jobs that it never runs."""
    if asked := _asked_of_moto.get():
        asked.append(response._get_action() or "")
        is_partiql = asked[0] == "dynamodb" and "Execute" in asked[-1]  # Which it does run.
        if _RUNS_CODE.match(asked[-1]) and not is_partiql:
            raise NotImplementedError
    return call(response)


@mends("pandas.io.parquet:_get_path_or_handle")
def _open_parquet(aws: Aws, find: Callable[..., Any], path: Any, *args: Any, **options: Any) -> Any:
    """With no storage options pandas takes pyarrow's S3 client, which is written in C++ and passes the stand-in by."""
    if aws.connections and aws.is_asked and str(path).startswith("s3://"):
        options["storage_options"] = options.get("storage_options") or {}
    return find(path, *args, **options)


@speeds_up("botocore.session:create_loader")
def _create_loader(caches: dict[str | None, Any], create: Callable[..., Any], search_path: str | None = None) -> Any:
    """Each hook makes a session, and each session would parse botocore's descriptions of the services again."""
    loader = create(search_path)
    if current_guard():
        loader._cache = caches.setdefault(search_path, {})
    return loader
