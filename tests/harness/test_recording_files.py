"""The format, matching, and when a file is recorded."""

import gzip
import json
import random
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.request import urlopen

import pytest
from network import dag_code, recording, serving

from dagtest.errors import DagtestError
from dagtest.fixtures import recordings as files
from dagtest.fixtures.exchange import Exchange, Reply, Sent
from dagtest.scrubbing.scrubber import Scrubber
from dagtest.services.http import matching
from dagtest.services.http.library import RecordingLibrary
from dagtest.services.http.tidy import tidy

pytestmark = pytest.mark.any_airflow

WRITTEN = """\
version: 1
exchanges:
  - request: {method: GET, url: "http://api/iss?b=2&a=x y"}
    response: {status: 503, text: try later}
    times: 2
  - request: {method: get, url: "http://API:80/iss?a=x+y&b=2"}
    response:
      json: {country: NO, zip: 0150, day: 2024-01-01, at: 12:30, n: 1.5, ok: true, none: null, "1": "1"}
  - request: {method: POST, url: "https://api/rows?key=placeholder", json: {a: 1, b: [2]}}
    response: {status: 201}
  - request: {method: POST, url: "https://api/forms"}
    response: {status: 202}
  - request: {method: POST, url: "https://api/forms", text: a=1&b=2}
    response: {status: 200}
"""


def open_tape(fixtures, text=None, name=None):
    recording(fixtures, text)
    return RecordingLibrary(fixtures).open("d", name, may_record=True, scrubber=Scrubber())


@pytest.mark.parametrize(
    "saved",
    [WRITTEN, WRITTEN.replace("\n", "\r\n").encode("utf-8-sig"), WRITTEN.encode("utf-16"), f"---\n{WRITTEN}---\n"],
)
def test_replies_play_in_order_and_the_last_repeats(saved, tmp_path):
    tape = open_tape(tmp_path, saved)
    replies = [tape.play(Sent("GET", "http://api/iss?a=x%20y&b=2", body=b"")) for _ in range(4)]

    assert [reply.status for reply in replies] == [503, 503, 200, 200]
    typed = {"country": "NO", "zip": "0150", "day": "2024-01-01", "at": "12:30", "n": 1.5, "ok": True, "none": None}
    assert json.loads(replies[-1].body) == typed | {"1": "1"}
    assert replies[-1].headers == [("Content-Type", "application/json")]
    assert tape.recorded_at is None
    assert tape.unused()[0].startswith("POST https://api/rows?key=REDACTED -> 201 (")
    assert len(tape.unused()) == 3


@pytest.mark.parametrize(
    ("url", "body", "status"),
    [
        ("https://api:443/rows?key=other", b'{"b":[2.0],  "a":1}', 201),
        ("https://api/rows?key=other", b'{"b": [3], "a": 1}', None),
        ("https://api/rows?key=other&more=1", b'{"a": 1, "b": [2]}', None),
        ("http://api/rows?key=other", b'{"a": 1, "b": [2]}', None),
        ("https://api/forms", b"b=2&a=1", 200),
        ("https://api/forms", b"anything", 202),
        ("https://api/forms/", b"", None),
    ],
)
def test_what_matches(url, body, status, tmp_path):
    reply = open_tape(tmp_path, WRITTEN).play(Sent("POST", url, body=body))
    assert (reply and reply.status) == status


def test_a_miss_shows_the_nearest_request_and_lines_that_mend_it(tmp_path):
    request = Sent("POST", "https://api/rows?key=REDACTED", body=b'{"a": 5, "b": [2]}')
    message = open_tape(tmp_path, WRITTEN).explain_miss("task 't'", request)

    assert "task 't' made a request that has no reply in" in message
    assert 'default.yaml, line 9)\n    recorded:  "a": 1,\n    requested: "a": 5,\n' in message
    assert "Nothing has asked for:\n  GET http://api/iss" in message
    assert "dagtest run d --record default" in message
    assert open_tape(tmp_path, WRITTEN + message.partition("that file:\n")[2]).play(request).status == 200
    first = open_tape(tmp_path, "").explain_miss("task 't'", request)
    assert open_tape(tmp_path, first.partition("that file:\n")[2]).play(request).status == 200


def test_a_triggered_dag_falls_back_on_its_own_recording(tmp_path):
    recording(tmp_path, WRITTEN, dag_id="child")
    tape, request = open_tape(tmp_path), Sent("POST", "https://api/forms", body=b"")
    assert tape.play(request) is None
    tape.fall_back_on("child")
    assert tape.play(request).status == 202


def entry(request="url: 'http://a/'", response="status: 200"):
    return f"version: 1\nexchanges:\n  - request: {{{request}}}\n    response: {{{response}}}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 2\nsomething: new", "line 1: format version 2 is newer"),
        ("- request: {}", "line 1: expected a recording"),
        ("exchanges:\n  request: {}", "line 2: `exchanges` must be a list"),
        ("exchanges:\n  - request: {url: 'http://a'}\n", "line 2: expected a `response`"),
        ("exchanges:\n\t- request", "line 2: this is not valid YAML.*no tabs"),
        ("recorded_at: yesterday", "`recorded_at` must be like"),
        ("version: 1\n---\nversion: 1", "line 3: the file takes one YAML document"),
        (entry(response="text: é").encode("latin-1"), "line 4: .*UTF-8"),
        (entry(request="url: /path"), "line 3: `url` must be a whole URL"),
        (entry(request="url: 'http://a:b/'"), "line 3: `url` cannot be read"),
        (entry(response="staus: 200"), "line 4: a `response` takes no 'staus'. Did you mean 'status'"),
        (entry(response="body: x"), "line 4: .*A body is `json`, `text` or `base64`"),
        (entry(response="status: ok"), "line 4: `status` must be a number"),
        (entry(response="status: 200, status: 500"), "line 4: duplicate key 'status'"),
        (entry(response="text: a, json: b"), "line 4: give one body"),
        (entry(response="text: {a: 1}"), "line 4: `text` must be text"),
        (entry(response="base64: '!'"), "line 4: `base64` cannot be turned into bytes"),
        (entry(response="error: slow"), "line 4: `error` must be timeout or reset"),
        (entry(response="error: reset, status: 200"), "line 4: a response with `error` takes nothing else"),
        (entry(response="headers: [a]"), "line 4: `headers` must be a mapping"),
        (entry(response='headers: {a: "b\\nc: d"}'), "line 4: header 'a' must be one line"),
        (entry(response="json: [&a [1, 1], &b [*a, *a], [*b, *b]]"), "line 4: a recording takes no aliases"),
        pytest.param(entry(response="json: " + "[" * 1_000_000), "line 4: .*nest", id="endless"),
        pytest.param(
            entry(response="json: " + "[" * 101 + "]" * 101), "line 4: this is nested more than 100", id="deep"
        ),
    ],
)
def test_a_malformed_file_gets_its_line_and_cause(text, message, tmp_path):
    with pytest.raises(DagtestError, match=rf"http/d/default\.yaml, .*{message}"):
        open_tape(tmp_path, text)


def test_a_huge_missing_or_misplaced_file_is_refused(tmp_path):
    with recording(tmp_path, "", "no_commit").open("wb") as file:
        file.truncate(51 * 2**20)
    for name, message in [
        ("no_commit", "larger than 50 MB"),
        ("nocommit", "Did you mean 'no_commit'"),
        ("../x", "name"),
    ]:
        with pytest.raises(DagtestError, match=message):
            open_tape(tmp_path, name=name)


def random_text(rng):
    pieces = [
        "a",
        " ",
        "\n",
        "\r\n",
        "\t",
        "é",
        "😀",
        "\x85",
        "\u2028",
        "\ufeff",
        "\x1b",
        ": ",
        "#",
        "- ",
        '"',
        "'",
        "\\",
    ]
    words = ["", "null", "True", "~", "1e5", "-0", "0150", "NO", "2024-01-01", "<<", "=", "...", "---", "*a", "\n...\n"]
    return rng.choice(words) if rng.random() < 0.3 else "".join(rng.choices(pieces + words, k=rng.randrange(8)))


def random_json(rng, depth=0):
    if depth and rng.random() < 0.3 * depth:
        return rng.choice([random_text(rng), rng.random() * 10 ** rng.randint(-30, 30), 1e16, -0.0, 10**30, None, True])
    items = [random_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if rng.random() < 0.5 else {random_text(rng): item for item in items}


def random_body(rng):
    layout = rng.choice([{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 3}])
    encoding = rng.choice(["utf-8", "utf-8", "latin-1", "utf-16", "shift_jis"])
    odd_json = ['{"a": 1.50}', '{"a": 1, "a": 2}', "[NaN]", '["\\ud800"]', '["\\/"]', "[" * 200 + "]" * 200, "[1e400]"]
    text = rng.choice(
        [
            random_text(rng),
            rng.choice(odd_json),
            *[json.dumps(random_json(rng), ensure_ascii=rng.random() < 0.5, **layout) + rng.choice(["", "\n"])] * 3,
        ]
    )
    body = rng.choice(
        [*[text.encode(encoding, "replace")] * 6, rng.randbytes(rng.randrange(99)), gzip.compress(text.encode())]
    )
    return body, rng.choice([[], [("Content-Type", f"text/x; charset={rng.choice([encoding, 'unknown'])}")]])


def test_any_body_survives_the_round_trip(tmp_path):
    rng, path, scrubber = random.Random(1), recording(tmp_path), Scrubber()
    for _ in range(40):
        bodies = [random_body(rng) for _ in range(40)]
        sent = [
            Exchange(Sent("PUT", f"http://a/{n}", headers, body), Reply(200, "OK", headers, body))
            for n, (body, headers) in enumerate(bodies)
        ]
        files.write(path, files.Recording(tidy([(each, scrubber) for each in sent]), datetime.now(UTC)))
        tape = open_tape(tmp_path)
        assert [tape.play(each.request) for each in sent] == [each.reply for each in sent]


def test_a_large_json_body_is_kept_as_text(tmp_path):
    body = json.dumps([{"name": "it's: é"}] * 60_000).encode()
    reply = Reply(200, "OK", [("Content-Type", "application/json")], body)

    files.write(
        path := recording(tmp_path), files.Recording([Exchange(Sent("GET", "http://a/"), reply)], datetime.now())
    )

    assert len(path.read_text().splitlines()) < 20
    assert open_tape(tmp_path).play(Sent("GET", "http://a/")) == reply


def test_an_upload_is_not_read_if_no_recorded_request_has_a_body(tmp_path, mocker):
    tape = open_tape(tmp_path, entry("method: PUT, url: 'http://a/?key=REDACTED'"))
    read = mocker.spy(matching, "plain_body")

    assert tape.play(Sent("PUT", "http://a/?key=1", body=b"[1]")).status == 200
    read.assert_not_called()


def test_the_work_of_replay_grows_linearly(tmp_path, monkeypatch):
    comparisons, fits = [], matching._fits
    monkeypatch.setattr(matching, "_fits", lambda *args: comparisons.append(args) or fits(*args))
    lines = (
        f"- {{request: {{url: 'http://a/botREDACTED/{n}?key=REDACTED&n=1'}}, response: {{text: {n}}}}}"
        for n in range(10_000)
    )
    tape = open_tape(tmp_path, "\n".join(["exchanges:", *lines]))
    for n in reversed(range(10_000)):
        assert tape.play(Sent("GET", f"http://a/botx/{n}?key=y&n=1", body=b"")).body == b"%d" % n
        assert len(comparisons) <= 4 * (10_000 - n)


def test_a_recorded_file_reads_well(tmp_path):
    polls = iter([b"wait"] * 3 + [b"done"] * 2)
    routes = {
        "/poll": lambda request: (200, [("X-Request-Id", str(id(request)))], next(polls)),
        "/a": (200, [("Link", "<b>"), ("Content-Type", "application/json")], b'{"z":1,"a":["x"]}'),
    }
    with serving(routes) as server, dag_code(tmp_path, "missing"):
        for path in ["poll"] * 5 + ["a"]:
            urlopen(f"{server.url}/{path}").read()
    version, stamp, rest = recording(tmp_path).read_text().replace(server.url, "URL").split("\n", 2)

    assert (version, stamp) == ("version: 1", f"recorded_at: {open_tape(tmp_path).recorded_at:%Y-%m-%dT%H:%M:%SZ}")
    assert rest == RECORDED


RECORDED = """\
exchanges:
  - request:
      method: GET
      url: URL/a
    response:
      status: 200
      headers:
        Link: <b>
      layout: compact
      json:
        z: 1
        a:
        - x
  - request:
      method: GET
      url: URL/poll
    response:
      status: 200
      headers:
        Content-Type: []
      text: wait
    times: 3
  - request:
      method: GET
      url: URL/poll
    response:
      status: 200
      headers:
        Content-Type: []
      text: done
"""
OLD = f"recorded_at: 2025-01-01T00:00:00Z\n{entry()}"


@pytest.mark.parametrize(
    ("text", "when_missing", "when_all"),
    [(None, True, True), ("", True, True), ("exchanges: []", True, True), (OLD, False, True), (WRITTEN, False, False)],
)
def test_which_files_are_recorded(text, when_missing, when_all, tmp_path):
    recording(tmp_path, text)
    for mode, expected in [("no", False), ("missing", when_missing), ("all", when_all)]:
        library = RecordingLibrary(tmp_path, mode, lambda line: None)
        assert not library.will_record("d", None, may_record=False)
        assert library.open("d", None, may_record=True, scrubber=Scrubber()).live is expected
        library.discard()


def test_a_file_is_recorded_once_by_all_workers_and_only_by_a_test_that_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(uuid, "uuid4", lambda session=uuid.uuid4(): session)  # noqa: B008
    path, said = recording(tmp_path, OLD), []

    def a_test(passes):
        library = RecordingLibrary(tmp_path, "all", said.append)
        if (tape := library.open("d", None, may_record=True, scrubber=Scrubber())).live:
            tape.record(Sent("GET", "http://a/new"), Reply())
            assert library.open("d", None, may_record=False, scrubber=Scrubber()).play(Sent("GET", "http://a/new"))
        library.keep() if passes else library.discard()
        return tape.live

    assert a_test(passes=False)
    assert path.read_text() == OLD
    with ThreadPoolExecutor(4) as workers:
        assert sum(workers.map(a_test, [True] * 8)) == 1
    assert "http://a/new" in path.read_text()
    assert [line.split()[0] for line in said] == ["Recording", "Recording", "Wrote"]


def test_a_recorder_killed_in_mid_write_loses_nothing(tmp_path):
    path = recording(tmp_path, OLD)
    script = f"""
import datetime, pathlib, resource, signal
from dagtest.fixtures.recordings import *
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # The kernel kills it at the thousandth byte.
exchange = Exchange(Sent("GET", "http://a/"), Reply(body=b"x" * 9999))
write(pathlib.Path({str(path)!r}), Recording([exchange], datetime.now()))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGXFSZ
    assert sorted(each.stat().st_size for each in path.parent.iterdir()) == [len(OLD), 1000]
    assert path.read_text() == OLD
    files.write(path, files.Recording([], datetime.now(UTC)))
    assert list(path.parent.iterdir()) == [path]


def test_an_edited_file_is_read_again(tmp_path):
    library, statuses = RecordingLibrary(tmp_path), []
    for response in ("status: 200", "status:  404"):
        recording(tmp_path, entry(response=response))
        statuses.append(
            library.open("d", None, may_record=True, scrubber=Scrubber()).play(Sent("GET", "http://a")).status
        )
    assert statuses == [200, 404]


def test_differences_name_hosts_and_variables_but_no_secret(tmp_path):
    same = {"AIRFLOW_VAR_SAME": "1", "PATH": "a"}
    fixtures = {
        "AIRFLOW_CONN_A": "http://:x@a",
        "AIRFLOW_CONN_B": '{"host": "https://b"}',
        "AIRFLOW_VAR_REPO": "x/y",
        "AIRFLOW_VAR_API_KEY": "x",
    }
    shell = {
        "AIRFLOW_CONN_A": "http://:s3cr3t-1@real:81",
        "AIRFLOW_CONN_B": "https://me:pw@b:443",
        "AIRFLOW_VAR_REPO": "my/repo",
        "AIRFLOW_VAR_API_KEY": "s3cr3t-2",
    }

    assert RecordingLibrary(tmp_path / "fixtures").differences(fixtures | same, shell | same) == [
        "Connection 'a' is at real:81 in the shell but at a in fixtures/, so replay may miss.",
        "Variable 'repo' is 'my/repo' in the shell but 'x/y' in fixtures/, so replay may miss.",
    ]
