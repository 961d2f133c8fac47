"""Every client records from a loopback server, and gets the same replies once that server is gone."""

import asyncio
import gzip
import http.client
import io
import itertools
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import aiohttp
import httpx
import pytest
import requests
import responses
import trustme
import urllib3
from network import dag_code, recording, serving

from dagtest.errors import DagtestError
from dagtest.patching import REGISTRY
from dagtest.session.session import Session

pytestmark = pytest.mark.any_airflow


@pytest.fixture(scope="module")
def authority():
    authority = trustme.CA()
    with authority.cert_pem.tempfile() as authority.path:
        authority.context = ssl.create_default_context(cafile=authority.path)
        yield authority


def with_requests(method, url, body, ca):
    reply = requests.request(method, url, data=body, verify=ca.path, timeout=5)
    return reply.status_code, reply.raw.headers.getlist("X-Tag"), reply.content


def with_urllib3(method, url, body, ca):
    with urllib3.PoolManager(ca_certs=ca.path, retries=urllib3.Retry(read=False)) as pool:
        reply = pool.request(method, url, body=body)
    return reply.status, reply.headers.getlist("X-Tag"), reply.data


def with_urllib(method, url, body, ca):
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, body, method=method), context=ca.context)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.headers.get_all("X-Tag", []), reply.read()


def with_httpx(method, url, body, ca):
    reply = httpx.request(method, url, content=body, verify=ca.context, follow_redirects=True)
    return reply.status_code, reply.headers.get_list("X-Tag"), reply.content


def with_async_httpx(method, url, body, ca):
    async def fetch():
        async with httpx.AsyncClient(verify=ca.context, follow_redirects=True) as client:
            reply = await client.request(method, url, content=body)
        return reply.status_code, reply.headers.get_list("X-Tag"), reply.content

    return asyncio.run(fetch())


def with_aiohttp(method, url, body, ca):
    async def fetch():
        async with aiohttp.ClientSession() as session, session.request(method, url, data=body, ssl=ca.context) as reply:
            return reply.status, reply.headers.getall("X-Tag", []), await reply.content.read()

    return asyncio.run(fetch())


CLIENTS = [with_requests, with_urllib3, with_urllib, with_httpx, with_async_httpx, with_aiohttp]


def routes():
    polls = iter([b"wait", b"wait", b"wait", b"done", b"done"])
    return {
        "/json": (200, [("X-Tag", "a"), ("X-Tag", "b")], b'{"b":1.50,"a":[]}'),
        "/latin": (
            200,
            [
                ("X-Tag", "Å à".encode().decode("latin-1")),
                ("X-Name", "é"),
                ("Content-Type", "text/plain; charset=latin-1"),
            ],
            "déjà vu".encode("latin-1"),
        ),
        "/gzip": (200, [("Content-Encoding", "gzip")], gzip.compress(b'{"packed": true}', 1, mtime=0)),
        "/deflate": (200, [("Content-Encoding", "deflate")], zlib.compress(b"deflated")),
        "/binary": (200, [], bytes(range(256))),
        "/stream": (200, [], [b"one\n", b"two\n"]),
        "/moved": (302, [("Location", "/page?n=3")], b""),
        "/page": lambda request: (200, [], request.path.encode()),
        "/echo": lambda request: (201, [], request.body),
        "/poll": lambda request: (200, [], next(polls)),
        "/missing": (404, [], b"no"),
        "/down": (503, [], b"later"),
    }


@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
@pytest.mark.parametrize("client", CLIENTS)
def test_replay_gives_what_the_server_gave(client, tls, authority, tmp_path):
    def ask(url):
        paths = ["json", "latin", "gzip", "deflate", "binary", "stream", "moved", "missing", "down", *["poll"] * 5]
        replies = [client("GET", f"{url}/{path}", None, authority) for path in paths]
        replies += [client("POST", f"{url}/echo", body, authority) for body in (b"first", b"\xff\x00second")]
        replies.append(client("HEAD", f"{url}/binary", None, authority))
        with ThreadPoolExecutor(4) as pool:
            return replies + list(pool.map(lambda n: client("GET", f"{url}/page?n={n}", None, authority), range(8)))

    with serving(routes(), authority if tls else None) as server:
        unwatched = ask(server.url)
        server.routes = routes()
        with dag_code(tmp_path, "missing") as live:
            assert ask(server.url) == unwatched
    with dag_code(tmp_path) as replay:
        assert ask(server.url) == unwatched
    assert live.violations == replay.violations == replay.playback.unused() == []
    assert sorted(map(repr, replay.requests)) == sorted(map(repr, live.requests))
    assert [request.status for request in replay.requests[6:10]] == [302, 200, 404, 503]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_token_that_an_allowed_host_issues_is_known(client, chunked, authority, tmp_path):
    pieces = [b'{"access_token": "Zq1x-', b'issued"}']
    login = {"/login": (200, [("X-Auth-Token", "Zq2x-issued")], pieces if chunked else b"".join(pieces))}
    with serving(login) as server, dag_code(tmp_path, allow=[server.address]) as guard:
        assert client("GET", f"{server.url}/login", None, authority)[2] == b"".join(pieces)
    assert guard.scrubber.text("Zq1x-issued Zq2x-issued") == "REDACTED REDACTED"


class FuturePool:
    """Has the call shape of a pool of urllib3-future, whose connections vcrpy cannot drive."""

    scheme, host, port = "https", "shop.invalid", 443

    def _make_request(self, conn, method, url, *, body, preload_content, decode_content, multiplexed, **_):
        assert (preload_content, decode_content, multiplexed) == (True, False, False)
        headers = {"Content-Encoding": "gzip", "X-Tag": url}
        return urllib3.HTTPResponse(io.BytesIO(gzip.compress(body)), headers, 201, decode_content=False)

    _make_request.__module__ = "urllib3.connectionpool"


def test_urllib3_future_records_and_replays(tmp_path):
    def ask(pool):
        reading = {"preload_content": False, "decode_content": True, "retries": None, "multiplexed": True}
        reply = pool._make_request(None, "POST", "/echo?a=1", body=iter([b"a", b"b"]), headers={}, **reading)
        return reply.status, reply.headers["X-Tag"], reply.read()

    [patch, *_] = (
        each for each in REGISTRY if each.targets == "urllib3.connectionpool:HTTPConnectionPool._make_request"
    )
    with patch.apply(Session.current.sandbox.services.http, to=FuturePool):
        with dag_code(tmp_path, "missing"):
            assert ask(FuturePool()) == (201, "/echo?a=1", b"ab")
        with dag_code(tmp_path) as replay:
            assert ask(FuturePool()) == (201, "/echo?a=1", b"ab")
    assert [each.url for each in replay.requests] == ["https://shop.invalid/echo?a=1"]
    assert replay.violations == replay.playback.unused() == []


@pytest.mark.parametrize("client", CLIENTS)
def test_recording_still_checks_certificates(client, authority, tmp_path):
    with serving(routes(), trustme.CA()) as server, dag_code(tmp_path, "missing"):
        with pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
            client("GET", f"{server.url}/json", None, authority)
        assert server.seen == []


@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
def test_boto3(tls, authority, tmp_path):
    import boto3

    packed = gzip.compress(b"a,b\n1,2\n", 1)
    listing = b"<ListBucketResult><Contents><Key>2024/report-1.csv</Key></Contents></ListBucketResult>"
    bucket = {
        "/b": (200, [], listing),
        "/b/old.csv": (200, [("Content-Encoding", "gzip")], packed),
        "/b/new.csv": (200, [("ETag", '"e1"')], b""),
        "/b/gone": (404, [], b"<Error><Code>NoSuchKey</Code></Error>"),
    }

    def ask(url, key):
        credentials = {"aws_access_key_id": key, "aws_secret_access_key": key, "region_name": "us-east-1"}
        s3 = boto3.client("s3", endpoint_url=url, verify=authority.path, **credentials)
        assert s3.list_objects_v2(Bucket="b")["Contents"] == [{"Key": "2024/report-1.csv"}]
        assert s3.get_object(Bucket="b", Key="old.csv")["Body"].read() == packed
        assert s3.head_object(Bucket="b", Key="old.csv")["ContentLength"] == len(packed)
        assert s3.put_object(Bucket="b", Key="new.csv", Body=io.BytesIO(b"rows"))["ETag"] == '"e1"'
        with pytest.raises(s3.exceptions.NoSuchKey):
            s3.get_object(Bucket="b", Key="gone")

    with serving(bucket, authority if tls else None) as server, dag_code(tmp_path, "missing"):
        ask(server.url, "the-real-key-1")
    with dag_code(tmp_path) as replay:
        ask(server.url, "placeholder")
    assert replay.violations == []
    assert "the-real-key-1" not in recording(tmp_path).read_text()


def test_uploads_match_though_their_boundaries_change(tmp_path):
    async def upload_with_aiohttp(url):
        form = aiohttp.FormData({"kind": "aiohttp"})
        form.add_field("file", io.BytesIO(b"\x00\x01"), filename="a.bin")
        async with aiohttp.ClientSession(url) as session, session.post("/moved", data=form) as reply:
            return await reply.text()

    def ask(url):
        return [
            requests.post(f"{url}/size", files={"file": ("a.txt", b"text")}).text,
            httpx.post(f"{url}/size", files={"file": ("a.txt", b"other")}).text,
            requests.post(f"{url}/size", data=iter([b"in ", b"pieces"])).text,
            urllib.request.urlopen(f"{url}/size", iter([b"more ", b"pieces"])).read(),
            asyncio.run(upload_with_aiohttp(url)),
        ]

    sizes = {
        "/size": lambda request: (200, [], b"%d" % len(request.body)),
        "/moved": (307, [("Location", "/size")], b""),
    }
    with serving(sizes) as server:
        unwatched = ask(server.url)
        with dag_code(tmp_path, "missing"):
            assert ask(server.url) == unwatched
    with dag_code(tmp_path):
        assert ask(server.url) == unwatched
        with pytest.raises(DagtestError, match="requested: changed"):
            requests.post(f"{server.url}/size", files={"file": ("a.txt", b"changed")})


def test_connections_made_or_imported_before_the_run_are_replayed_too(tmp_path):
    with serving({"/a": (200, [], b"real")}) as server, requests.Session() as session:
        recording(tmp_path, f"exchanges: [{{request: {{url: '{server.url}/a'}}, response: {{text: played}}}}]")
        assert session.get(f"{server.url}/a").text == "real"
        with dag_code(tmp_path):
            assert list(session.get(f"{server.url}/a", stream=True).iter_content(4)) == [b"play", b"ed"]
            connection = HTTPConnection(server.address)
            connection.connect()
            connection.request("GET", "/a")
            assert connection.getresponse().read() == b"played"
        assert session.get(f"{server.url}/a").text == "real"
        assert type(http.client.HTTPConnection(server.address)) is HTTPConnection
        assert len(server.seen) == 2


@pytest.mark.parametrize(
    ("client", "timeout", "reset"),
    [
        (with_requests, requests.ReadTimeout, requests.ConnectionError),
        (with_urllib3, urllib3.exceptions.ReadTimeoutError, urllib3.exceptions.ProtocolError),
        (with_urllib, TimeoutError, ConnectionResetError),
        (with_httpx, httpx.ReadTimeout, httpx.TransportError),
        (with_async_httpx, httpx.ReadTimeout, httpx.TransportError),
        (with_aiohttp, TimeoutError, aiohttp.ClientConnectionError),
    ],
)
def test_a_timeout_or_reset_is_the_clients_own_error(client, timeout, reset, authority, tmp_path):
    replies = itertools.chain([None], itertools.repeat((200, [], b"ok")))
    with serving({"/a": lambda request: next(replies)}) as server, dag_code(tmp_path, "missing"):
        with pytest.raises(reset):
            client("POST", f"{server.url}/a", b"x", authority)
        client("POST", f"{server.url}/a", b"x", authority)
    first = (
        f"exchanges:\n  - {{request: {{method: POST, url: '{server.url}/a', text: x}}, response: {{error: timeout}}}}\n"
    )
    recording(tmp_path, recording(tmp_path).read_text().replace("exchanges:\n", first))

    with dag_code(tmp_path) as replay:
        for error in (timeout, reset):
            with pytest.raises(error):
                client("POST", f"{server.url}/a", b"x", authority)
        assert client("POST", f"{server.url}/a", b"x", authority)[2] == b"ok"
    assert [request.status for request in replay.requests] == [None, None, 200]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_miss_reaches_no_server_and_no_proxy(client, authority, tmp_path, monkeypatch):
    with serving(routes()) as server, serving({}) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with dag_code(tmp_path) as replay, pytest.raises(DagtestError):
            client("GET", f"{server.url}/json", None, authority)
    assert server.seen == proxy.seen == []
    [violation] = replay.violations
    assert "task 'fetch' of DAG 'd'" in violation
    assert f"GET {server.url}/json" in violation


def test_a_proxy_that_the_dag_names_is_not_needed_for_replay(tmp_path):
    with serving({}) as server, serving({}) as proxy, dag_code(tmp_path / "x"):
        url = f"https://{server.address}/a"
        recording(tmp_path, f"exchanges: [{{request: {{url: '{url}'}}, response: {{text: played}}}}]")
        with dag_code(tmp_path) as innermost:
            assert requests.get(url, proxies={"https": proxy.url}).text == "played"
    assert len(innermost.requests) == 1


def test_an_allowed_host_gets_real_requests_unless_the_recording_has_the_reply(tmp_path):
    with serving(routes()) as server:
        recording(tmp_path, f"exchanges: [{{request: {{url: '{server.url}/json'}}, response: {{text: played}}}}]")
        with dag_code(tmp_path, allow=[server.address]) as traffic:
            assert requests.get(f"{server.url}/json").text == "played"
            assert requests.get(f"{server.url}/down").text == httpx.get(f"{server.url}/down").text == "later"
    assert [request.status for request in traffic.requests] == [200, 503, 503]


def test_stubs_of_responses_win_and_the_rest_is_replayed(tmp_path):
    with serving({}) as server, responses.RequestsMock() as stubs:
        entries = (f"{{request: {{url: '{server.url}/{path}'}}, response: {{text: played}}}}" for path in "ab")
        recording(tmp_path, f"recorded_at: 2025-01-01\nexchanges: [{', '.join(entries)}]")
        stubs.get(f"{server.url}/a", body="stubbed", status=202)
        with dag_code(tmp_path, "all") as traffic:
            assert [requests.get(f"{server.url}/{path}").text for path in "ab"] == ["stubbed", "played"]
        with pytest.raises(requests.ConnectionError, match="refused by Responses"):
            requests.get(f"{server.url}/b")
    assert not traffic.playback.live
    assert [request.status for request in traffic.requests] == [202, 200]


def test_transports_without_a_network_are_left_alone(tmp_path):
    transport = httpx.MockTransport(lambda request: httpx.Response(204))
    with dag_code(tmp_path) as traffic:
        assert httpx.Client(transport=transport).get("http://in-process.invalid./").status_code == 204
    assert traffic.requests == traffic.violations == []


def test_no_client_is_imported_until_one_is_used(tmp_path):
    script = f"""
import sys, pathlib, network
from dagtest.project import Project
network.Session(Project.from_settings(pathlib.Path.cwd(), {{}}))
with network.dag_code(pathlib.Path({str(tmp_path)!r})):
    print(sorted({{"vcr", "requests", "urllib3", "aiohttp", "httpx", "botocore"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent, text=True) == "[]\n"
