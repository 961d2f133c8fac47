import json
import random
from datetime import date
from pathlib import Path

import pytest
import yaml

from dagtest import DagtestError
from dagtest.fixtures.values import fixture_env, fixture_pools, given_env
from dagtest.project import Project


@pytest.fixture
def with_files(tmp_path):
    def write(files):
        (tmp_path / "fixtures").mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / "fixtures" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return Project.from_settings(tmp_path, {})

    return write


@pytest.mark.parametrize("text", ["NO", "0150", "1.10", "12:30", "2024-01-01", "True", "null", "1e3", "0x1F", "", "é"])
@pytest.mark.parametrize(
    ("name", "form"),
    [("variables.yaml", "x: {}\r\n"), ("variables.env", "x={}\r\n"), (".env", "export AIRFLOW_VAR_X={}\r\n")],
)
def test_a_plain_value_is_the_text_as_typed(with_files, text, name, form):
    assert fixture_env(with_files({name: "\ufeff" + form.format(text)})) == {"AIRFLOW_VAR_X": text}


def test_a_nested_value_has_the_types_of_json(with_files):
    text = "x: {rows: 10, on: true, none: null, rate: 0.5, text: [NO, 0150, 12:30, 2024-01-01, '7', !!str 8]}"

    value = json.loads(fixture_env(with_files({"variables.yml": text}))["AIRFLOW_VAR_X"])

    texts = ["NO", "0150", "12:30", "2024-01-01", "7", "8"]
    assert value == {"rows": 10, "on": True, "none": None, "rate": 0.5, "text": texts}


def test_exported_variables_lose_their_wrapper(with_files):
    text = '{"a": {"description": "why", "value": {"n": 1}}, "b": 1.10, "c": true, "d": {"value": 1}}'

    assert list(fixture_env(with_files({"variables.json": text})).values()) == [
        '{"n": 1}',
        "1.10",
        "true",
        '{"value": 1}',
    ]


EXPORTED = {
    "conn_type": "postgres",
    "description": None,
    "login": "0150",
    "password": "p@ss #w'\"${x}",
    "host": "db",
    "port": 5432,
    "schema": None,
    "extra": '{"a":{"b":1}}',
}


@pytest.mark.parametrize(
    "files",
    [
        {"connections.json": json.dumps({"my-db": EXPORTED})},
        {"connections.yaml": yaml.dump({"my-db": EXPORTED})},
        {"connections.env": f"my-db={json.dumps(EXPORTED)}\n"},
    ],
)
def test_airflow_reads_its_own_exports_back(with_files, monkeypatch, files):
    from airflow.providers.common.compat.sdk import BaseHook

    for name, value in fixture_env(with_files(files)).items():
        monkeypatch.setenv(name, value)

    found = BaseHook.get_connection("my-db")

    assert (found.login, found.password, found.port, found.schema) == ("0150", EXPORTED["password"], 5432, None)
    assert found.extra_dejson == {"a": {"b": 1}}


@pytest.mark.parametrize(
    "uri", ["google-cloud-platform://", "http://https://a.b%2Fc", "sqlite:////tmp/a@b.db", "x://u:p%23@h:1/d?to=a@b"]
)
def test_a_uri_is_handed_on_as_it_is(with_files, uri):
    assert fixture_env(with_files({"connections.env": f"c={uri}"})) == {"AIRFLOW_CONN_C": uri}


def test_any_password_survives(with_files):
    rng = random.Random(7)
    alphabet = [*" \t\n\"'\\#$%&*!:@/?{}[]=~-0.é☃😀", "null", "NO"]
    passwords = ["".join(rng.choices(alphabet, k=rng.randint(1, 8))) for _ in range(300)]
    for name, dump in [("connections.yaml", yaml.dump), ("connections.json", json.dumps)]:
        project = with_files({name: dump({f"c{n}": {"password": each} for n, each in enumerate(passwords)})})

        env = fixture_env(project)

        assert [json.loads(env[f"AIRFLOW_CONN_C{n}"])["password"] for n in range(300)] == passwords
        (project.fixtures / name).unlink()


def test_connections_can_share_fields_through_an_anchor(with_files):
    text = "a: &base {conn_type: http, host: a, password: 0150}\nb: {<<: *base, host: b}"

    found = json.loads(fixture_env(with_files({"connections.yaml": text}))["AIRFLOW_CONN_B"])

    assert found == {"conn_type": "http", "host": "b", "password": "0150"}


def test_astros_settings_lie_under_the_fixtures_and_the_roots_env_is_not_read(with_files):
    project = with_files(
        {
            "variables.yaml": "stage: test",
            "pools.json": '{"exported": {"slots": 3, "include_deferred": true}, "short": 1}',
        }
    )
    (project.root / ".env").write_text("AIRFLOW_VAR_REAL=secret")
    (project.root / "airflow_settings.yaml").write_text("""
airflow:
  connections:
    - {conn_id: , conn_type: , conn_extra: {example_extra_field: example-value}}
    - {conn_id: db, conn_type: postgres, conn_host: h, conn_login: , conn_port: 5432, conn_extra: {ssl: true}}
    - {conn_id: api, conn_uri: "http://api"}
  pools:
    - {pool_name: small, pool_slot: 2, pool_description: }
  variables:
    - {variable_name: stage, variable_value: dev}
    - {variable_name: country, variable_value: NO}
""")

    assert fixture_env(project) == {
        "AIRFLOW_VAR_STAGE": "test",
        "AIRFLOW_VAR_COUNTRY": "NO",
        "AIRFLOW_CONN_DB": '{"conn_type": "postgres", "host": "h", "port": 5432, "extra": {"ssl": true}}',
        "AIRFLOW_CONN_API": "http://api",
    }
    assert fixture_pools(project) == {"small": (2, False), "exported": (3, True), "short": (1, False)}


def test_settings_in_an_env_file_are_not_applied(with_files):
    text = "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN=postgresql://real\n# note\nAIRFLOW_VAR_A='${HOME} #1'\n"

    assert fixture_env(with_files({".env": text})) == {"AIRFLOW_VAR_A": "${HOME} #1"}


def test_empty_files_are_fine(with_files):
    assert fixture_env(with_files({"variables.yaml": "---\n# none\n", "connections.json": "", ".env": "\n"})) == {}


def test_an_edit_is_seen(with_files):
    assert fixture_env(with_files({"variables.yaml": "a: 1"})) == {"AIRFLOW_VAR_A": "1"}
    assert fixture_env(with_files({"variables.yaml": "a: 22"})) == {"AIRFLOW_VAR_A": "22"}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
REFUSED = [
    ("variables.yaml", "a: 1\na: 2", "line 2: duplicate key 'a'"),
    ("variables.json", '{"a": 1, "a": 2}', "duplicate key 'a'"),
    ("variables.env", "a=1\na=2", "duplicate key 'a'"),
    ("variables.env", "a=1\n\nb hunter2", "line 3 is not NAME=value"),
    ("variables.yaml", "a: 1\nA: 2", "both become AIRFLOW_VAR_A"),
    ("variables.yaml", "a=b: 1", "no environment variable can carry 'a=b'"),
    ("variables.yaml", 'a: "\\0"', "no environment variable can carry 'a'"),
    ("variables.yaml", "a: " + "x" * 140_000, "over 128 KiB"),
    ("variables.yaml", "a: {{ ds }}", "line 1: .* needs quotes"),
    ("variables.yaml", "- a", "expected a mapping"),
    ("variables.yaml", "a: é".encode("utf-16"), "not UTF-8"),
    ("variables.yaml", BOMB, "expands to over"),
    ("variables.yaml", "a: &a [*a]", "expands to over"),
    ("variables.json", "[" * 100_000, "nested too deeply"),
    ("variables.json", " " * 5_000_001, "over the limit"),
    ("connections.yaml", "c:\n  password: !hunter2", "line 2: .* needs quotes"),
    ("connections.yaml", "c:\n  password: &hunter2", "line 2: .* needs quotes"),
    ("connections.yaml", "c:\n  password: *hunter2", "line 2: .* in quotes"),
    ("connections.yaml", "c:\n  password: {hunter2}", "must be text"),
    ("connections.yaml", "c: {pasword: hunter2}", "Did you mean 'password'"),
    ("connections.yaml", "c: {port: http}", "whole number"),
    ("connections.yaml", "c: {extra: hunter2}", "not a JSON object"),
    ("connections.yaml", "c: {uri: 'x://h', password: hunter2}", "both a URI and"),
    ("connections.yaml", "c: hunter2", "must be a URI"),
    ("connections.yaml", "c: x://me:hunter2#@db", "percent-encoding"),
    ("connections.yaml", "c: x://me:12/hunter2@db", "percent-encoding"),
    ("pools.yaml", "p: many", "whole number of slots"),
]


@pytest.mark.parametrize(("name", "text", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_a_refusal_names_the_file_and_the_cause_but_no_secret(with_files, name, text, cause):
    with pytest.raises(DagtestError, match=f"fixtures/{name} cannot be read: .*{cause}") as raised:
        fixture_env(with_files({name: text}))

    assert "hunter2" not in str(raised.value)


def test_two_files_may_not_disagree(with_files):
    with pytest.raises(DagtestError, match=r"variables.json cannot be read: 'a' and 'a' in fixtures/variables.yaml"):
        fixture_env(with_files({"variables.yaml": "a: 1", "variables.json": '{"a": 2}'}))


def test_a_tests_own_values():
    variables = {"text": "NO", "n": 3, "on": True, "file": Path("/a"), "nested": {"n": "1", "day": date(2024, 1, 2)}}

    assert given_env(variables, {"uri": "http://a", "fields": {"host": "a", "port": "80", "password": 150}}) == {
        "AIRFLOW_VAR_TEXT": "NO",
        "AIRFLOW_VAR_N": "3",
        "AIRFLOW_VAR_ON": "true",
        "AIRFLOW_VAR_FILE": "/a",
        "AIRFLOW_VAR_NESTED": '{"n": "1", "day": "2024-01-02"}',
        "AIRFLOW_CONN_URI": "http://a",
        "AIRFLOW_CONN_FIELDS": '{"conn_type": "generic", "host": "a", "port": 80, "password": "150"}',
    }
    with pytest.raises(DagtestError, match="variables= cannot be read"):
        given_env(["a"], None)
