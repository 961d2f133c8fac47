"""Filling a database from fixtures/data, and reading SQL, which the two database stand-ins share."""

import json
import random
from datetime import date
from decimal import Decimal

import pytest

from dagtest import DagtestError
from dagtest.services.sql.statements import effect_of, split

CONNECTIONS = {
    "postgres": "postgres://etl@seeds.corp.example/shop",
    "snowflake": {"conn_type": "snowflake", "extra": {"account": "acme", "database": "shop"}},
}
SCHEMA = """
create table users (id int primary key, name varchar, joined date, credit numeric(8, 2) default 5, active boolean);
create table orders (id int, user_id int references users (id));
"""


class Seeds:
    def __init__(self, repo, engine):
        self.repo, self.engine = repo, engine
        repo.write("fixtures/connections.yaml", json.dumps({"Shop": CONNECTIONS[engine]}))

    def open(self, files):
        for name, text in ({"1_schema.sql": SCHEMA} | files).items():
            path = self.repo.write(f"fixtures/data/Shop/{name}", "")
            path.write_bytes(text.encode() if isinstance(text, str) else text)
        assert self.repo.session
        self.repo.next_test()
        return self.repo.session.service("Shop")


@pytest.fixture(params=CONNECTIONS)
def seeds(repo, request):
    return Seeds(repo, request.param)


def values(db, table):
    return [tuple(row.values()) for row in db.rows(f"select * from {table} order by 1")]


def test_sql_files_run_in_name_order_and_then_csv_files_in_key_order(seeds):
    db = seeds.open(
        {
            "2_more.sql": "\ufeffcreate schema raw;\r\ncreate table raw.events (note text); -- ; it's done\r\n",
            "orders.csv": 'user_id, id\n2.0, "1"\n',
            "users.csv": '\ufeffID; Name ;joined;active;\r\n1;"O\'Brien;\n100%";2025-03-01;TRUE;\r\n;;;;\r\n\r\n2;;;;',
            "raw.events.csv": "note\nNULL\n",
            "._users.csv": b"\xff",
            "README.md": "Not data.",
        }
    )
    db.load("users", [{"id": 3, "joined": date(2025, 3, 2)}, {"id": 4, "credit": Decimal("0.10")}])

    assert values(db, "users") == [
        (1, "O'Brien;\n100%", date(2025, 3, 1), 5, True),
        (2, None, None, 5, None),
        (3, None, date(2025, 3, 2), 5, None),
        (4, None, None, Decimal("0.10"), None),
    ]
    assert (values(db, "orders"), values(db, "raw.events")) == ([(1, 2)], [("NULL",)])
    with pytest.raises(DagtestError, match=r"(?i)load\('users'\), row 2: .*no column 'nme'. Did you mean 'name'"):
        db.load("users", [{"id": 5}, {"nme": "Ada"}])


def test_a_fault_names_its_file_and_line(seeds):
    faults = [
        ("users.csv", 'id,name\n1,"A\nB"\nx,C\n', r"users\.csv, line 4: .*x"),
        ("users.csv", "id,name\n1,A,B\n", r"users\.csv, line 2: it has 3 cells"),
        ("users.csv", "Users of March\nid\n", r"users\.csv, line 1 \(the header\): .*no column"),
        ("users.csv", "id,joined\n1,01/02/2025\n", r"users\.csv, line 2: .*year first"),
        ("users.csv", "id,name\n1,Zoë\n".encode("cp1252"), r"users\.csv, line 2: this is not UTF-8"),
        ("user.csv", "id\n", r"user\.csv: there is no table 'user'.*fixtures/data/shop/\*\.sql"),
        ("2_more.sql", "select 1;\n\nselect * from nothing_there;", r"(?i)2_more\.sql, line 3: .*nothing_there"),
    ]
    for name, text, message in faults:
        with pytest.raises(DagtestError, match=message):
            seeds.open({name: text})


def test_what_pg_dump_writes_is_a_seed(repo):
    dump = """
select pg_catalog.set_config('search_path', '', false);
create schema app authorization admin;
create table app.tags (id int generated always as identity, names text[], more jsonb);
copy app.tags (id, names) from stdin;
1\t{it's}
\\.
comment on table app.tags is 'Labels';
grant all on app.tags to reader;
alter database shop set search_path = app, public;
"""
    for _ in range(2):
        db = Seeds(repo, "postgres").open({"dump.sql": dump, "tags.csv": "id\n7\n"})
        db.load("tags", [{"names": ["a"], "more": {"b": [1]}}])

        assert values(db, "tags") == [(1, ["it's"], None), (7, None, None), (8, ["a"], {"b": [1]})]


@pytest.mark.parametrize(
    ("sql", "effect"),
    [
        ("with s as (select * from b) insert into a select * from s", ("write", "a, b")),
        ("insert into a (x) values (1), ('select') on conflict (x) do update set x = 2", ("write", "a")),
        ("with gone as (delete from a returning *) select count(*) from gone", ("delete", "a")),
        ("select extract(year from at) from a join s.b using (x), c for update", ("read", "a, s.b, c")),
        ("select * into b from a", ("write", "b, a")),
        ("update a set x = 1 from b", ("write", "a, b")),
        ("copy a (x) from stdin with (format csv)", ("write", "a")),
        ("copy a (x) to stdout", ("read", "a")),
        ("copy (select * from a) to stdout with csv header", ("read", "a")),
        ("truncate a, b_2", ("delete", "a, b_2")),
        ("refresh materialized view concurrently a", ("write", "a")),
        ("table a", ("read", "a")),
        ("/* first */ commit", None),
    ],
)
def test_what_a_statement_does(sql, effect):
    assert effect_of(next(split(sql, "postgres")), "postgres") == effect


@pytest.mark.parametrize("dialect", CONNECTIONS)
def test_a_semicolon_in_a_string_or_a_comment_ends_nothing(dialect):
    chance, pieces = (
        random.Random(1),
        ["'a;'''", '"b;\'"', "$$ ;' $$", "/* ;' */", "-- ;'\n", "x", "$1", "\n", "e'\\';'"],
    )
    for _ in range(200):
        statements = [f"select {' '.join(chance.choices(pieces, k=5))} end" for _ in range(3)]

        assert [each.sql for each in split(";\n".join(statements) + ";; -- done", dialect)] == statements
