"""Writes seeded DAGs for chaos to judge. Each odd one has a planted fault, and all have what only looks like one.

`python benchmarks/planted.py` judges 200 of them, on PostgreSQL and S3 too: see tests/services/requirements.txt.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

HELPERS = """\
import gzip, json, random, time, uuid
from datetime import UTC, datetime
from pathlib import Path

from airflow.providers.common.compat.sdk import Variable, get_current_context

DATA = Path("/dagtest-planted")


def now():
    return datetime.now(UTC).isoformat()


def append(name, line):
    with (DATA / name).open("a") as file:
        print(line, file=file)


def pull(task_id):
    return get_current_context()["ti"].xcom_pull(task_ids=task_id)


def sql(text):
    from airflow.providers.postgres.hooks.postgres import PostgresHook

    return PostgresHook("db").run(text.split(";"), handler=lambda cursor: cursor.description and cursor.fetchall())[-1]


def put(key, content):
    from airflow.providers.amazon.aws.hooks.s3 import S3Hook

    S3Hook("lake").load_bytes(content, key, "lake", replace=True)
"""
TABLE = "sql('create table if not exists N (id serial primary key, n int, at timestamptz default now())')"
# A step is a chain of tasks, each a list of statements. N stands for a name of the step's own.
SOUND = {
    "files": [
        [["return 1"]],
        [["time.sleep(90)", "return now()"]],
        [["return str(uuid.uuid4()), random.random()"]],
        [["Variable.set('N', 'done')"]],
        [["Variable.set('N', now())"]],
        [["(DATA / 'N.json').write_text(json.dumps({'n': 1, 'loaded': time.time(), 'batch': uuid.uuid4().hex}))"]],
        [["(DATA / 'N.csv').write_text(f'n,at\\n1,{now()}\\n2,{now()}')"], ["return (DATA / 'N.csv').read_text()[:6]"]],
        [["(DATA / 'N.txt').write_text('\\n'.join(random.sample('abcdef', 6)))"]],
        [["(DATA / 'N.gz').write_bytes(gzip.compress(b'1'))"]],
        [["if not (DATA / 'N').exists(): append('N', 1)"]],
        [["(DATA / 'N').write_text('x')"], ["(DATA / 'N').unlink(missing_ok=True)"]],
    ],
    "services": [
        [
            [TABLE, "sql('delete from N; insert into N (n) values (1), (2)')"],
            ["return sql('select sum(n) from N')[0][0]"],
        ],
        [[TABLE, "return sql('truncate N; insert into N (n) values (3) returning id')[0][0]"]],
        [
            [TABLE, "sql('delete from N; insert into N (n) values (1), (2)')"],
            ["sql('drop table if exists N_facts; create table N_facts as select id as dim_id, n from N')"],
        ],
        [
            [
                "sql('create table if not exists N (n int primary key, at timestamp, tag uuid)')",
                "sql('insert into N values (1, now(), gen_random_uuid()) on conflict (n) do update set at = now()')",
            ]
        ],
        [["put('N/day.json', json.dumps([{'n': 1, 'at': now()}]).encode())"]],
    ],
}
PILES_UP = {
    "files": [
        ["append('N.log', 'row')"],
        ["append('N.jsonl', json.dumps({'n': 1, 'at': now()}))"],
        ["Variable.set('N', str(int(Variable.get('N', 0)) + 1))"],
        ["(DATA / f'N-{uuid.uuid4()}.csv').write_text('n\\n1')"],
    ],
    "services": [
        [TABLE, "sql('insert into N (n) values (1), (2)')"],
        [TABLE, "sql('insert into N (n) select 0 where not exists (select from N); update N set n = n + 5')"],
        ["put(f'N/{now()}.csv', b'n\\n1')"],
    ],
}
# The first task starts afresh, so only a retry of the second does harm.
RESET_THEN_ADD = {
    "files": [
        [["(DATA / 'N').write_text('')"], ["append('N', now())"]],
        [["Variable.set('N', '0')"], ["Variable.set('N', str(int(Variable.get('N')) + 1))"]],
    ],
    "services": [[[TABLE, "sql('truncate N')"], ["sql('insert into N (n) values (1)')"]]],
}
NEEDS_AN_EDGE = {
    "files": [
        [["return 7"], ["return pull('N_0')"]],
        [["(DATA / 'N').write_text('x')"], ["return (DATA / 'N').read_text()"]],
        [["Variable.set('N', 'first')"], ["Variable.set('N', 'second')"]],
        [["Variable.set('N', '1')"], ["Variable.set('N_copy', Variable.get('N', '0'))"]],
    ],
    "services": [
        [[TABLE, "sql('truncate N; insert into N (n) values (1)')"], [TABLE, "return sql('select n from N')"]]
    ],
}
FAULTS = ("not-idempotent", "unsafe-retry", "missing-dependency", "hidden-failure")


def dag_source(seed, kinds):
    rng, fault = random.Random(seed), FAULTS[seed // 2 % 4] if seed % 2 else None
    lines, ends = [], []

    def choose(table):
        return rng.choice([each for kind in kinds for each in table[kind]])

    def step(chain, retries=None, is_joined=True):
        name, above = f"s{len(ends)}", rng.sample(ends, min(len(ends), rng.randint(0, 2)))
        for at, statements in enumerate(chain):
            tries = rng.randint(0, 2) if retries is None else retries[at]
            body = "".join(f"\n        {re.sub(r'(?<![A-Z])N(?![A-Za-z])', name, each)}" for each in statements)
            luck = f", priority_weight={999 - 500 * at}" * (not is_joined)  # The test passes by luck.
            lines.append(
                f"    @task(retries={tries}{luck})\n    def {name}_{at}():{body}\n    {name}_{at} = {name}_{at}()"
            )
            lines.extend(f"    {each} >> {name}_{at}" for each in above)
            above = [f"{name}_{at}"] if is_joined else above
        ends.append(f"{name}_{len(chain) - 1}")

    count = rng.randint(3, 5)
    planted_at = rng.randrange(count)
    for at in range(count):
        step(choose(SOUND))
        if at == planted_at and fault == "not-idempotent":
            step([choose(PILES_UP)], [0])
        elif at == planted_at:
            is_retry = fault == "unsafe-retry" or (fault != "missing-dependency" and rng.random() < 0.5)
            step(choose(RESET_THEN_ADD), [1, int(fault == "unsafe-retry")]) if is_retry else step(
                choose(NEEDS_AN_EDGE), None, fault != "missing-dependency"
            )
    everything = f"[{', '.join(ends)}]"
    last = {
        "teardown": f"{everything} >> task(task_id='tidy')(lambda: 1)().as_teardown()",
        "beside": f"{everything} >> (end := task(task_id='end')(lambda: 1)())\n    {everything} >> {_tidy('all_done')}",
        "told": f"{everything} >> {_tidy('all_done')}",
        "hidden": f"{everything} >> {_tidy(rng.choice(['all_done', 'one_success', 'none_skipped']))}",
    }
    ending = "hidden" if fault == "hidden-failure" else rng.choice(["teardown", "beside", "told"])
    options = "default_args={'on_failure_callback': print}" * (ending == "told")
    head = "from airflow.providers.common.compat.sdk import DAG, task\nfrom helpers import *\n\n"
    head += f"with DAG('dag_{seed}', start_date=datetime(2025, 1, 1), schedule='@daily', catchup=False, {options}):"
    return "\n".join([head, *lines, f"    {last[ending]}", ""]), fault


def _tidy(rule):
    return f"task(task_id='tidy', trigger_rule={rule!r})(lambda: 1)()"


def write(folder, seeds, kinds):
    """Gives the fault of each DAG, or None."""
    files = {"dags/helpers.py": HELPERS, "pytest.ini": "[pytest]\ndagtest_paths = /dagtest-planted\n"}
    files["fixtures/connections.yaml"] = "db: postgres://db.example/db\nlake: aws://\n" * ("services" in kinds)
    faults = {}
    for seed in seeds:
        files[f"dags/dag_{seed}.py"], faults[f"dag_{seed}"] = dag_source(seed, kinds)
    test = "def test_run(run_dag, name):\n    run_dag(name)\n"
    files["test_runs.py"] = f"import pytest\n\n@pytest.mark.parametrize('name', {list(faults)})\n{test}"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return faults


def findings_in(output):
    return {(dag_id, name) for dag_id, name in re.findall(r"(?m)^dags/(\w+)\.py\S* \[(?!note)([\w-]+)\]", output)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    args, for_pytest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        faults = write(Path(folder), range(args.first, args.first + args.count), ["files", "services"])
        command = [sys.executable, "-m", "pytest", "-q", "--dagtest-chaos", *for_pytest]
        output = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=False).stdout
    found, planted = findings_in(output), {(dag_id, fault) for dag_id, fault in faults.items() if fault}
    print(output)
    print(f"Found {len(found & planted)} of {len(planted)}:", dict(Counter(name for _, name in found & planted)))
    print("Missed:", sorted(planted - found))
    print("Alarms on sound DAGs:", sorted(each for each in found if not faults[each[0]]))
    print("Further findings on faulty DAGs:", sorted(each for each in found - planted if faults[each[0]]))


if __name__ == "__main__":
    main()
