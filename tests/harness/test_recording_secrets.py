"""Secrets stay out of files and messages, replay works without them, and ordinary data is left alone."""

import base64
import gzip
import html
import json
import random
import string
from urllib.parse import quote, quote_plus

import pytest
import requests
import yaml
from network import dag_code, recording, serving

from dagtest.errors import DagtestError
from dagtest.scrubbing.scrubber import Scrubber

pytestmark = pytest.mark.any_airflow

AWKWARD = 'Zq1x p@ss/"é&+Zq2x'
REAL = {
    "password": AWKWARD,
    "login": "real-client",
    "extra": "Zq3x-extra",
    "variable": "Zq4x-variable",
    "in_json": "Zq5x-nested",
    "hook": "T01/B02/Zq6xhook",
}
PLACEHOLDERS = {
    "password": "x",
    "login": "me",
    "extra": "token",
    "variable": "placeholder",
    "in_json": "test",
    "hook": "a/b",
}


def environment(values):
    password = quote(values["password"], safe="")
    return {
        "AIRFLOW_CONN_API": f"http://{values['login']}:{password}@api?x_api_key={values['extra']}",
        "AIRFLOW_CONN_HOOK": json.dumps({"conn_type": "http", "password": values["hook"]}),
        "AIRFLOW_VAR_STRIPE_KEY": values["variable"],
        "AIRFLOW_VAR_SETTINGS": json.dumps({"db": {"password": values["in_json"]}, "table": "orders-2024"}),
    }


def b64(text):
    return base64.b64encode(text.encode()).decode()


def leaky_routes():
    """Each planted secret holds Zq, a number and x."""
    echoes = [
        AWKWARD,
        quote(AWKWARD),
        quote_plus(AWKWARD),
        quote(quote(AWKWARD)),
        html.escape(AWKWARD),
        json.dumps(AWKWARD),
        b64(f"real-client:{AWKWARD}"),
    ]
    echoes.append("Zq7x-issued Zq9x-cookie-1 Zq13x-own-bearer")
    issued = {"access_token": "Zq7x-issued", "Refresh-Token": "Zq8x", "token_type": "bearer", "expires_in": 3600}
    return {
        "/oauth/token": (200, [("Set-Cookie", "sid=Zq9x-cookie-1; Path=/"), ("X-Auth-Token", "Zq10x")], issued),
        "/files/Zq7x-issued": (302, [("Location", "/echo?X-Amz-Signature=Zq11x&page=2&SIG=Zq12x")], b""),
        "/echo": (200, [("X-Debug", "saw Zq3x-extra")], "\n".join(echoes).encode()),
        "/hook/T01/B02/Zq6xhook": (200, [], b"ok"),
        "/packed": (200, [("Content-Encoding", "gzip")], gzip.compress(b'{"apiKey":"Zq14x","seen":"Zq4x-variable"}')),
        "/archive": (200, [], gzip.compress(b"rows Zq5x-nested")),
        "/binary": (200, [], b"\x00\xff" + AWKWARD.encode() + b"\x00"),
        "/utf16": (200, [("Content-Type", "text/plain; charset=utf-16")], f"is {AWKWARD}".encode("utf-16")),
        "/xml": (200, [], b"<r><SecretAccessKey>Zq15x</SecretAccessKey><s:SessionToken>Zq16x</s:SessionToken></r>"),
        "/html": (200, [], b'<input name="csrf_token" type="hidden" value="Zq17x"><a href="/x?a=1&amp;api_key=Zq18x">'),
        "/form": (200, [], b"oauth_token=Zq19x&scope=repo"),
        "/nested": (200, [], {
            "config": json.dumps({"client_secret": "Zq20x"}),
            "clone": "https://bot:Zq21x@git/x",
            "env": [{"name": "DB_PASSWORD", "value": "Zq22x"}],
            "pem": "-----BEGIN PRIVATE KEY-----\nZq23x\n-----END PRIVATE KEY-----",
            "session": "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.Zq24x",
        }),
        "/any": (200, [], b""),
    }  # fmt: skip


def talk(url, values):
    session = requests.Session()
    form = {"grant_type": "client_credentials", "client_id": values["login"], "client_secret": values["password"]}
    token = session.post(f"{url}/oauth/token", data=form, auth=(values["login"], values["password"].encode())).json()
    replies = [
        session.get(f"{url}/files/{token['access_token']}", headers={"AUTHORIZATION": "Bearer Zq13x-own-bearer"}),
        session.post(
            f"{url}/hook/{values['hook']}", json={"note": f"key is {values['variable']}", "user": values["login"]}
        ),
        session.get(f"{url}/any", params={"key": "Zq25x", "Access_Token": "Zq26x", "q": values["in_json"]}),
        session.post(f"{url}/any", json={"auth": {"Password": "Zq27x"}}, cookies={"c": "Zq28x"}),
        session.put(f"{url}/any", data={"passwd": "Zq29x"}, files={"f": ("f.txt", values["extra"])}),
        session.get(url.replace("//", "//me:Zq30x@") + "/any"),
        *(
            session.get(f"{url}/{path}")
            for path in ("packed", "archive", "binary", "utf16", "xml", "html", "form", "nested")
        ),
    ]
    return token["token_type"], [reply.status_code for reply in replies]


def test_thirty_planted_secrets_are_nowhere_and_placeholders_replay(tmp_path):
    with serving(leaky_routes()) as server, dag_code(tmp_path, "missing", env=environment(REAL)) as live:
        recorded = talk(server.url, REAL)
    with dag_code(tmp_path, env=environment(PLACEHOLDERS)) as replay:
        assert talk(server.url, PLACEHOLDERS) == recorded
    with dag_code(tmp_path, env=environment(REAL)) as missing, pytest.raises(DagtestError):
        requests.post(f"{server.url}/other/Zq3x-extra?token=Zq25x", json={"a": AWKWARD, "secret": "Zq26x"})

    text = recording(tmp_path).read_text()
    blobs = [
        base64.b64decode(side["base64"])
        for each in yaml.safe_load(text)["exchanges"]
        for side in each.values()
        if "base64" in side
    ]
    unpacked = [gzip.decompress(blob) if blob.startswith(b"\x1f\x8b") else blob.replace(b"\0", b"") for blob in blobs]
    everything = f"{text} {unpacked} {live.requests} {missing.requests} {missing.violations}"
    assert len(blobs) >= 2
    assert [line for line in everything.splitlines() if "Zq" in line] == []
    assert b64(f"real-client:{AWKWARD}")[16:-4] not in everything
    assert replay.violations == replay.playback.unused() == []


ORDINARY = [
    '{"key": "3943506", "price": 0.1, "nextPageToken": "Cg0xMjM0NTY3ODkw", "token_type": "bearer", "max_tokens": 4096}',
    '{"text": "a test of the airflow password policy", "sort_key": "orders-2024", "author": "Ann", "secret": false}',
    "https://api/search?q=test&page_token=abc123def456&code=US&monkey=1",
    "    token = get_token(conn_id, password=conn.password, api_key=api_key)",
    "Invalid token: expired. Basic authentication failed for user ann@example.com: no cookie: none was set",
    "<Key>2024/report-1.csv</Key><NextContinuationToken>1ueGcxLPRx1Tr</NextContinuationToken>",
    "KeyError: 'password'",
    'Basic JavaScript, for the bearer of Bearer authorization_uri="https://login"',
    '[{"customer_key": 100234, "account_key": "A-17", "appid": 730440, "pass": "yes", "auth": "required"}]',
    '{"session_id": "0b6f1c1e-5a51-4c0e-9d3a-2f4f6d1f7a10"}',
    '{"tokens": ["the", "cat", "2024"], "total_tokens": 123456789, "keys": ["orders-2024-01"], "refresh": "wait_for"}',
    '{"refresh": "2025-01-01T00:00:00Z", "access": "read_only_for_members", "pageTokens": ["Cg0xMjM0NTY3ODkw"]}',
    '{"credentials": {"project_id": "shop-123456", "expiry": "2025", "region": "europe-west1"}, "n": "a1b2c3d4"}',
    "{'tokens': [{'symbol': 'ETH', 'address': '0x52908400098527886'}], 'next': 'abcdef123456'} ?refresh=true",
]


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_data_is_left_alone(text):
    scrubber = Scrubber.from_environ(
        {
            "AIRFLOW_CONN_A": "http://ann:test@api",
            "AIRFLOW_CONN_B": "postgres://airflow:airflow@db/1?sslmode=require",
            "AIRFLOW_CONN_C": '{"password": "1", "extra": {"token_url": "https://api/search"}}',
            "AIRFLOW_VAR_REPORT_KEYS": '["customer_key", "2024/report-1.csv"]',
            "AIRFLOW_VAR_DB_CREDENTIALS": '{"flow": "authentication", "region": "europe-west1"}',
            "AIRFLOW_VAR_S3_KEY": "2024/report-1.csv",
            "AIRFLOW_VAR_SETTINGS": '{"table": "orders-2024", "password": "password"}',
        }
    )
    assert scrubber.text(text) == text
    assert scrubber.body(text.encode(), [], learn=True) == text.encode()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("401 for url: https://h/a?Key=k1&b=2", "401 for url: https://h/a?Key=REDACTED&b=2"),
        ("{'Authorization': 'Token abc', 'a': 'b'}", "{'Authorization': 'REDACTED', 'a': 'b'}"),
        ("curl -H 'X-Api-Key: abc123def' -H 'Cookie: a=b; c=d'", "curl -H 'X-Api-Key: REDACTED' -H 'Cookie: REDACTED'"),
        ("host=db password=pw user=me", "host=db password=REDACTED user=me"),
        ("postgres://me:p@ss@db/x", "postgres://me:REDACTED@db/x"),
        ('{ "pin_password" : 123456,\n "n": 1.50 }', '{ "pin_password" : "REDACTED",\n "n": 1.50 }'),
    ],
)
def test_a_secret_is_known_by_its_name(text, expected):
    assert Scrubber().body(text.encode(), []).decode() == expected


def test_a_short_password_is_blanked_where_a_request_sends_it(tmp_path):
    with serving({"/a": (200, [], b"a pear a day")}) as server:
        for mode, password in [("missing", "pear"), ("no", "placeholder")]:
            with dag_code(tmp_path, mode, env={"AIRFLOW_CONN_A": f"http://me:{password}@a"}):
                assert requests.get(f"{server.url}/a?p={password}").text == "a pear a day"
    assert "/a?p=REDACTED" in recording(tmp_path).read_text()


@pytest.mark.parametrize("token", ["tok123", "issued-token", "20240001", "AbCdEfGhIjKl"])
def test_an_issued_token_is_known_from_then_on(token):
    scrubber = Scrubber()
    scrubber.body(json.dumps({"token": token}).encode(), [], learn=True)
    assert scrubber.text(f"/files/{token}/1") == "/files/REDACTED/1"


SECRET = "Zq7xKw93LmPv28RtYb64"


@pytest.mark.parametrize(
    "data",
    [
        {"api_keys": {"prod": SECRET}},
        {"tokens": [SECRET]},
        {"refresh": SECRET},
        {"access": SECRET},
        {"credentials": {"eu": [{"android": SECRET}]}},
        {"secrets": [{"name": "prod", "value": SECRET}]},
        {"auth": {"key": SECRET}},
    ],
)
def test_a_telling_name_counts_at_any_depth(data):
    expected = json.loads(json.dumps(data).replace(SECRET, "REDACTED"))
    assert Scrubber().data(data) == expected
    assert Scrubber().text(f"got {data}") == f"got {expected}"
    assert json.loads((issued := Scrubber()).body(json.dumps(data).encode(), [], learn=True)) == expected
    given = Scrubber.from_environ({"AIRFLOW_VAR_SETTINGS": json.dumps(data)})
    assert issued.text(f"/v1/{SECRET}") == given.text(f"/v1/{SECRET}") == "/v1/REDACTED"


@pytest.mark.parametrize("text", ["<r><ApiKeys><Id>1</Id><Prod>%s</Prod></ApiKeys><N>a1b2c3d4</N></r>", "tokens[a]=%s"])
def test_xml_and_forms_nest_too(text):
    assert Scrubber().text(text % SECRET) == text % "REDACTED"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CONN_TEAMS", json.dumps({"host": f"https://shop.example/in/{SECRET}"})),
        ("CONN_A", json.dumps({"host": f"hooks.example/in/{SECRET}/"})),
        ("CONN_A", f"https://hooks.example/in/{SECRET}"),
        ("CONN_A", "http://" + quote(f"https://hooks.example/in/{SECRET}", safe="")),
        ("CONN_A", json.dumps({"extra": {"webhook_endpoint": f"in/{SECRET}"}})),
        ("VAR_URL", f"https://hooks.example/in/{SECRET}"),
        ("VAR_WEBHOOKS", json.dumps({"ops": {"url": f"https://shop.example/in/{SECRET}"}})),
    ],
)
def test_a_webhook_is_secret_wherever_it_is_kept(name, value):
    scrubber = Scrubber.from_environ({f"AIRFLOW_{name}": value, "AIRFLOW_CONN_WEBHOOK": "https://a/api/v2beta1"})
    assert scrubber.text(f"https://h/in/{SECRET} https://a/api/v2beta1") == "https://h/REDACTED https://a/api/v2beta1"


def test_a_variable_of_keys_is_secret_where_they_look_so():
    scrubber = Scrubber.from_environ({"AIRFLOW_VAR_STRIPE_KEYS": json.dumps({"eu": [SECRET], "by": "shop_name"})})
    assert scrubber.text(f"{SECRET} shop_name") == "REDACTED shop_name"


@pytest.mark.parametrize("password", ["warehouse", "shop_etl", "sales2024"])
def test_a_password_that_is_a_word_in_a_name_leaves_the_name_readable(password):
    connection = {"host": f"{password}.example", "password": password}
    scrubber = Scrubber.from_environ({"AIRFLOW_CONN_A": json.dumps(connection)})
    scrubber.names.add(f"dags/{password}.py")
    names = f"dags/{password}.py: task '{password}_1' of DAG 'load_{password}' tried to reach {password}.example"
    assert scrubber.text(f"{names} with {password}.") == f"{names} with REDACTED."


def test_pytest_shows_no_part_of_a_password(repo):
    password = "Zq7xKw93LmPv28RtYb64NcHd51GsJf80AaQw12Er34Ty56Ui78Op90Zq8x"
    repo.write("fixtures/connections.yaml", f"shop: {{password: {password}}}")
    repo.write(
        "test_it.py",
        """
        import json, os
        def read(): return json.loads(os.environ["AIRFLOW_CONN_SHOP"])["password"]
        def test_unequal(): assert read() == "other"
        def test_nearly_equal(): assert read() == read() + "!"
        def test_in_a_list(): assert [read()] * 9 == []
        def test_prints(): print(read())
        """,
    )
    repo.write("test_broken.py", "from test_it import read\nraise ValueError(read())")

    options = "-rA", "-l", "--continue-on-collection-errors", "--junitxml=out/junit.xml", "--dagtest-report=out"
    output = repo.pytest(*options).stdout

    assert "3 failed, 1 passed, 1 error" in output
    assert "== 'other'" in output
    shown = output + "".join(path.read_text() for path in (repo.root / "out").iterdir())
    assert [line for line in shown.splitlines() if password[:5] in line or password[-5:] in line] == []


def test_chance_letters_in_a_binary_body_are_no_field():
    noise = b"\x00\x89 pw=\xfe\x01\x02?key=\xe9a\x03"
    field = b'Content-Disposition: form-data; name="password"\r\n\r\n%s\r\n'
    assert Scrubber().body(field % b"abc" + noise, []) == field % b"REDACTED" + noise


def test_data_is_scrubbed_at_any_depth():
    scrubber = Scrubber.from_environ({"AIRFLOW_VAR_GITHUB_TOKEN": "s3cr3t-value"})
    data = {"rows": [{"key": "k", "apiKey": "a", "n": 1, "note": ("is s3cr3t-value", b"s3cr3t-value")}], "token": None}
    assert scrubber.data(data) == {
        "rows": [{"key": "k", "apiKey": "REDACTED", "n": 1, "note": ("is REDACTED", b"REDACTED")}],
        "token": None,
    }


def test_any_password_is_found_in_any_spelling():
    rng = random.Random(5)
    spellings = [
        str,
        repr,
        quote,
        quote_plus,
        html.escape,
        json.dumps,
        lambda s: json.dumps(json.dumps(s)),
        lambda s: repr(s.encode()),
    ]
    for _ in range(100):
        password = "Zq" + "".join(rng.choices(string.punctuation + " é€😀abc123", k=rng.randint(4, 20))) + "Zq"
        scrubber = Scrubber.from_environ({"AIRFLOW_CONN_A": f"http://me:{quote(password, safe='')}@h"})
        for spell in spellings:
            assert "Zq" not in scrubber.text(f"before {spell(password)} after"), spell(password)
        assert "REDACTED" in scrubber.text(b64("x" * rng.randrange(3) + password + "tail"))
