"""`dagtest check`. One folder holds a faulty and a sound DAG file for each kind of finding, and is checked once."""

import textwrap

import pytest

from dagtest.adapter.checking import WHILE_CHECKING
from dagtest.checks import check_project
from dagtest.checks.deployment import off_path
from dagtest.project import Project
from dagtest.versions import since

HEAD = """\
import json, os, socket, sys, time
from datetime import date, datetime, timedelta
from airflow.providers.common.compat.sdk import DAG, Asset, Param, TaskGroup, Variable, chain, task
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
def bash(command, task_id="t", **options):
    return BashOperator(task_id=task_id, bash_command=command, **options)
def make(dag_id=os.path.basename(__file__)[:-3], **options):
    return DAG(dag_id, **{"schedule": "@daily", "start_date": datetime(2025, 1, 1), **options})
"""
FIRST_LINE = HEAD.count("\n") + 1
ON_ASSET = 'schedule=[Asset("s3://a/b")]'


def dag(body, options=""):
    return f"with make({options}):\n{textwrap.indent(body, '    ')}\n"


NOTIFIER = "from alerts import Alert\n"
POOLS = "warehouse: 4"


def notifying(text, event="failure"):
    return NOTIFIER + dag(f"bash('', on_{event}_callback=[print, Alert({text!r})])")


def waiting_for(*names):
    return dag("bash('')", f"schedule=[{', '.join(f'Asset({name!r})' for name in names)}]")


def template(text, options=""):
    return dag(f"bash({text!r})", options)


# name: (source, the finding, its line in the source, words of its cause or fix)
FAULTY = {
    "missing_module": ("x = 1\nimport no_such_module", "import-error", 2, "No module named 'no_such_module'"),
    "syntax": ("x = 1\ndef broken(:", "import-error", 2, "SyntaxError"),
    "in_a_helper": ("import broken_helper", "import-error", 1, "broken_helper.py"),
    "not_from_its_variable": ('Variable.get("unset")\nmistyped', "import-error", 2, "NameError"),
    "helped_by_an_earlier_file": ('os.environ["LEFT_BEHIND"]', "import-error", 1, "KeyError"),
    "cycle": (dag('a = bash("", "a")\na >> a'), "cycle", 2, "Cycle detected"),
    "twin_a": (dag("pass", '"twin"'), "duplicate-id", 1, "dags/twin_b.py"),
    "twin_b": (dag("pass", '"twin"'), "duplicate-id", 1, "dags/twin_a.py"),
    "twins_in_one_file": (dag("pass", '"inner"') * 2, "duplicate-id", 1, "'inner'"),
    "unlike_twins": (dag("pass", '"unlike"') + dag('bash("")', '"unlike"'), "duplicate-id", 1, "'unlike'"),
    "own_timetable": (
        "from airflow.timetables.simple import OnceTimetable\nclass Mine(OnceTimetable): pass\n"
        + dag("pass", '"mine", schedule=Mine()'),
        *("serialization", 3, "not registered"),
    ),
    "hangs": ("x = 1\nwhile True: time.sleep(0.1)", "hang", 2, "timed out"),
    "exits": ("sys.exit(0)", "exit", 1, "exits"),
    "zz_crashes": ("import ctypes\nctypes.string_at(0)", "crash", 2, "Segmentation fault"),
    "fetches": ('import requests\nrequests.get("http://config.invalid/a")', "network", 2, "config.invalid/a"),
    "replayed": ('import requests\nrequests.get("http://config.invalid/a")', "network", None, "HTTP request"),
    "connects_quietly": (
        'try: socket.create_connection(("db.invalid", 5432))\nexcept Exception: pass',
        *("network", 1, "db.invalid:5432"),
    ),
    "starts_now": (dag('bash("")', '"now", start_date=datetime.now()'), "unstable", 1, "start_date"),
    "starts_this_year": (dag("pass", '"y", start_date=datetime(date.today().year, 1, 1)'), "unstable", 1, "start_date"),
    # Only the extra hash seeds reorder this pair, on Python 3.11 and 3.13 alike.
    "from_a_set": (dag('chain(*[bash("", name) for name in {"a", "f"}])', '"s"'), "unstable", 1, "order of its tasks"),
    "dated_command": (dag('bash(f"load {date.today()}")', '"d"'), "unstable", None, "tasks.t.bash_command"),
    "random_id": (dag("pass", "os.urandom(4).hex()"), "unstable", None, "the ids of its DAGs"),
    "undefined": (template("echo {{ ds_nodsh }}"), "template", 2, "Did you mean 'ds_nodash'"),
    "param": (template("{{ params.tabel }}", 'params={"table": "a"}'), "template", 2, "Did you mean 'table'"),
    "manual_param": (template("{{ params.b }}", 'params={"a": 1}, schedule=None'), "template", 2, "'b'"),
    "nested_param": (template("{{ params.a.c }}", 'params={"a": {"b": 1}}'), "template", 2, "'c'"),
    "no_such_macro": (template("{{ macros.ds_subtract(ds, 1) }}"), "template", 2, "ds_subtract"),
    "no_such_filter": (template("{{ ds | nodash }}"), "template", 2, "nodash"),
    "text_is_no_date": (template("{{ ds | ds_nodash }}"), "template", 2, "strftime"),
    "unclosed": (template("{{ ds }"), "template", 2, "unexpected"),
    "no_such_attribute": (template("{{ ti.xcom_pul('t') }}"), "template", 2, "xcom_pul"),
    "after_an_unknown": (template("{{ ti.xcom_pull('t').a | int + 1 }} {{ nope }}"), "template", 2, "'nope'"),
    "in_an_else": (template("{% if dag_run.conf.a %}{% else %}{{ nope }}{% endif %}"), "template", 2, "'nope'"),
    "as_a_default": (template("{{ dag_run.conf.get('a', nope) }}"), "template", 2, "'nope'"),
    "script": (template("./load.sh"), "template", 2, "end it with a space"),
    "script_that_upstream_only_runs": (dag('bash("sh a.sh ", "a") >> bash("a.sh")'), "template", 2, "with a space"),
    "in_a_script": (template("bad.sh"), "template", None, "'nope'"),
    "in_arguments": (dag('task(lambda x: x, task_id="t")({"a": ["{{ nope }}"]})'), "template", 2, "op_args"),
    "in_a_mapped_task": (
        dag('BashOperator.partial(task_id="t", env={"A": "{{ nope }}"}).expand(bash_command=["a"])'),
        *("template", 2, "'nope'"),
    ),
    "in_many_tasks": (dag('for i in "abc": bash("{{ nope }}", i)'), "template", 2, "(and 2 more)"),
    "behind_a_variable": ('Variable.get("unset")\n' + template("{{ nope }}"), "template", 3, "'nope'"),
    "behind_a_json_variable": (
        'json.loads(Variable.get("unset"))["a"]["b"]\n' + dag("pass", '"j", start_date=datetime.now()'),
        *("unstable", 2, "start_date"),
    ),
    "pulls_nothing": (
        dag('with TaskGroup("g"): bash("", "a")\nbash("{{ ti.xcom_pull(task_ids=[\'a\']) }}", "u")'),
        *("reference", 3, "Did you mean 'g.a'"),
    ),
    "pulls_from_afar": (template("{{ ti.xcom_pull('x', dag_id='target') }}"), "reference", 2, "not in DAG 'target'"),
    "triggers_nothing": (dag('TriggerDagRunOperator(task_id="t", trigger_dag_id="targt")'), "reference", 2, "'target'"),
    "awaits_no_dag": (dag('ExternalTaskSensor(task_id="t", external_dag_id="gone")'), "reference", 2, "'gone'"),
    "awaits_no_task": (
        dag('ExternalTaskSensor(task_id="t", external_dag_id="target", external_task_id="x")'),
        *("reference", 2, "'x'"),
    ),
    "awaits_no_group": (
        dag('ExternalTaskSensor(task_id="t", external_dag_id="target", external_task_group_id="g.t")'),
        *("reference", 2, "'g.t'"),
    ),
    "notifier": (notifying("{{ dss }}"), "template", 3, "text of its on_failure_callback"),
    "notifier_of_success": (notifying("{{ exception }}", "success"), "template", 3, "'exception'"),
    "notifier_of_a_dag": (
        NOTIFIER + dag("bash('')", "on_failure_callback=Alert({'a': ['{{ exception }}']})"),
        *("template", 2, "] DAG 'notifier_of_a_dag' cannot render"),
    ),
    "notifier_of_a_mapped_task": (
        NOTIFIER
        + dag('BashOperator.partial(task_id="t", on_retry_callback=Alert("{{ no }}")).expand(bash_command=["a"])'),
        *("template", 3, "'no'"),
    ),
    "asset_in_the_singular": (waiting_for("shop_order"), "asset", 1, "Did you mean 'shop_orders'"),
    "asset_among_others": (waiting_for("shop_orders", "Shop-Orders"), "asset", 1, "'Shop-Orders'"),
    "asset_with_swapped_letters": (waiting_for("x://lake/sales_eu/v1/laod"), "asset", 1, "v1/load"),
    "february_30": (dag("pass", 'schedule="0 0 30 2 *"'), "schedule", 1, "'0 0 30 2 *'"),
    "april_31_or_an_asset": (
        "from airflow.timetables.trigger import CronTriggerTimetable as Cron\nfrom alerts import OrTime\n"
        + dag("pass", 'schedule=OrTime(Cron("0 0 31 4,6 *", timezone="UTC"), [Asset("shop_orders")])'),
        *("schedule", 3, "'0 0 31 4,6 *'"),
    ),
    "unlisted_pool": (dag('bash("", pool="warehuose")'), "pool", 2, "Did you mean 'warehouse'"),
    "from_dags": ("from dags.alerts import Alert", "import-error", 1, "PYTHONPATH"),
    "from_include": ("import include.tools", "import-error", 1, "PYTHONPATH"),
    "from_plugins_by_name": (
        "import importlib\nimportlib.import_module('plugins.extra')",
        "import-error",
        2,
        "PYTHONP",
    ),
    "from_dags_in_a_task": ("def work():\n    from dags import alerts", "import-error", 2, "PYTHONPATH"),
    "bad_yaml": ("import dagfactory\ndagfactory.load('flow.yml')", "import-error", None, "dags/flow.yml\n    KeyError"),
    "waived_for_one_dag": (
        template("{{ a }}", '"one", tags=["dagtest:ignore:template"]') + template("{{ b }}", '"two"'),
        *("template", 4, "DAG 'two'"),
    ),
}
if since(3):
    FAULTY |= {
        "asset_here": (dag('bash("", outlets=[Asset(name="n", uri="x://a/b")])'), "asset", 2, "dags/asset_there.py"),
        "asset_there": (waiting_for("n"), "asset", 1, "x://a/b"),
        "asset_named": (dag('bash("", inlets=[Asset(name="p", uri="x://c/d")])'), "asset", 2, "only one"),
        "asset_unnamed": (waiting_for("x://c/d"), "asset", 1, "dags/asset_named.py has 'p'"),
        "asset_reference": (dag("pass", 'schedule=Asset.ref(name="shop_ordrs")'), "asset", 1, "'shop_orders'"),
        "asset_after_a_decorated_one": (
            "from airflow.sdk import asset\n@asset(schedule=None)\ndef prices(): pass\n"
            "@asset(schedule=Asset('price'))\ndef margins(prices): pass",
            *("asset", 4, "Did you mean 'prices'"),
        ),
        "one_of_many_crons": (
            "from airflow.timetables.trigger import MultipleCronTriggerTimetable as Many\n"
            + dag("pass", 'schedule=Many("0 0 * * *", "0 0 31 2 *", timezone="UTC")'),
            *("schedule", 2, "'0 0 31 2 *'"),
        ),
    }
FAULTY_ON_3 = {
    "removed_name": (template("{{ execution_date }}"), "template", 2, "Airflow 3 removed"),
    "removed_attribute": (template("{{ dag_run.execution_date }}"), "template", 2, "Airflow 3 removed"),
    "asset_has_no_date": (template("{{ ds }}", ON_ASSET), "template", 2, "no logical date"),
    "asset_falls_back": (template("{{ dag_run.conf.d | default(ds) }}", ON_ASSET), "template", 2, "no logical date"),
}
SOUND_TEMPLATES = [
    "{{ ds }} {{ ts_nodash }} {{ macros.ds_add(ds, -1) }} {{ (data_interval_end - macros.timedelta(1)) | ds }}",
    "{{ dag_run.conf['a']['b'] }} {{ dag_run.conf.get('n', 1) | int * 2 }} {{ dag_run['conf'] | tojson }}",
    "{% for k, v in ti.xcom_pull(task_ids='t0').items() %}{{ k }}{{ v.x }}{% endfor %}",
    "{{ ti.xcom_pull(task_ids='t0') | map(attribute='a') | join(',') }} {{ {'a': ti.try_number} | tojson }}",
    "{{ ti.xcom_pull(task_ids='t' ~ dag_run.conf.n) }} {{ ti.xcom_pull(key='k') }} {{ ti.xcom_pull('g.t', 'target') }}",
    "{{ macros.ds_add(dag_run.conf.year ~ '-01-01', 1) }} {{ ('a' ~ run_id).split('_')[7] }} {{ params.m[run_id] }}",
    "{{ maybe | default('') }} {{ maybe if maybe is defined }} {{ params.get('other') }} {{ params.m.k }}",
    "{% if dag_run.conf.a == 1 %}{% set x = 1 %}{% elif dag_run.conf.a == 2 %}{% set x = 2 %}{% endif %}{{ x }}",
    "{% macro twice(x) %}{{ x }}{{ x }}{% endmacro %}{{ twice(ds) }}{% for i in range(2) %}{{ loop.last }}{% endfor %}",
    "{{ mine(ds).anything }} {{ ds | own }} {{ macros.extra.shout(ds) }} {% include dag_run.conf.file %}",
    "{{ prev_start_date_success.year }} {{ task.task_id }} {{ dag.dag_id }} {{ task_instance.map_index }}",
    "{% set a = [] %}{% for r in dag_run.conf.rows %}{% do a.append(r) %}{% endfor %}{{ a | first }} {{ a[0].x }}",
    "{% set ns = namespace(a=run_id) %}{% set ns.a = 2 %}{{ (dag_run.conf or {})['k'] }}",
    "{% raw %}{{ .Name }}{% endraw %}",
    "./load.sh ",
    "good.sh",
]
SOUND = {
    "a_leaves_things_behind": 'os.environ["LEFT_BEHIND"] = "1"\nos.chdir("/")\nprint("noise")\n' + template(""),
    "adds_the_root_itself": "import add_root\nfrom dags.alerts import Alert\n" + template(""),
    "adds_the_root_too": "import add_root\nimport include.tools\n" + template(""),
    "tries_both_imports": "try: from dags import alerts\nexcept ImportError: import alerts\n"
    "def work():\n    try:\n        import include\n    except ImportError: pass\n" + template(""),
    "producer": dag('bash("", pool="warehouse", outlets=[Asset("shop_orders"), Asset("x://lake/sales_eu/v1/load")])'),
    "assets_from_elsewhere": waiting_for(
        "shop_orders", "shop_returns", "x://lake/sales_us/v1/load", "x://lake/sales_eu/v2/load", "shop_orders_raw"
    ),
    "asset_with_an_alias": "from airflow.providers.common.compat.sdk import AssetAlias\n"
    + dag('bash("", outlets=[AssetAlias("any")])  # It may send "shop_orderz".', 'schedule=[AssetAlias("all")]'),
    "asset_by_an_alias": waiting_for("shop_orderz"),
    "leap_day": dag("pass", 'schedule="0 0 29 2 *"'),
    "notifiers": NOTIFIER
    + dag(
        "bash('', params={'a': 1}, on_failure_callback=Alert('{{ exception }} {{ ti.log_url }} {{ channel }}'))",
        "on_failure_callback=Alert('{{ reason }} {{ dag_run.run_id }} {{ params.a }} {{ task.task_id }}')",
    ),
    "yaml_of_another_tool": "import dagfactory\ndagfactory.load('pod.yml')\n" + template(""),
    "takes_over": "from adopted import pipeline\nimport registers_itself",
    "target": dag('with TaskGroup("g"): bash("")'),
    "templates": dag(
        f'for i, text in enumerate({SOUND_TEMPLATES}): bash(text, f"t{{i}}")',
        'params={"m": {"k": 1}}, user_defined_macros={"mine": lambda _: os._exit(1)}, '
        'user_defined_filters={"own": lambda _: os._exit(1)}',
    ),
    "plugin_timetable": "from extra import Never\n" + dag("pass", "schedule=Never()"),
    "params_from_conf": template("{{ params.anything }}", "schedule=None"),
    "required_param": template("{{ macros.ds_add(params.d, 1) }}", 'schedule=None, params={"d": Param(type="string")}'),
    "lenient": "import jinja2\n" + template("{{ nope }}", "template_undefined=jinja2.Undefined"),
    "asset_with_care": template("{{ ds if dag_run.logical_date }}{{ ds if dag_run.run_type == 'manual' }}", ON_ASSET),
    "own_rendering": "class Mine(BashOperator):\n    def render_template_fields(self, *_): pass\n"
    + dag('Mine(task_id="t", bash_command="{{ own_name }}")'),
    "taskflow": dag(
        'a = task(lambda: 1, task_id="a")()\nbash(f"echo {a}")\ntask(lambda x: x, task_id="b").expand(x=a)'
    ),
    "references": dag(
        'TriggerDagRunOperator(task_id="a", trigger_dag_id="target")\n'
        'TriggerDagRunOperator(task_id="b", trigger_dag_id="{{ dag_run.conf.next }}")\n'
        'TriggerDagRunOperator(task_id="c", trigger_dag_id="mine")\n'
        'TriggerDagRunOperator(task_id="f", trigger_dag_id="etl_prod")\n'
        'ExternalTaskSensor(task_id="d", external_dag_id="target", external_task_ids=["g.t"])\n'
        'ExternalTaskSensor(task_id="e", external_dag_id="target", external_task_group_id="g")'
    ),
    "steady": dag(
        'chain(*[bash("", name) for name in sorted({"p", "q", "r"})])\n'
        'task(lambda **_: datetime.now(), task_id="t")(f=lambda: 1, o=object(), names={"p", "q", "r", "s"})',
        'tags=["a", "b", "c"], params={"day": str(date.today())}, default_args={"on_failure_callback": lambda _: 1}',
    ),
    "needs_fixtures": 'n = int(Variable.get("count"))\nVariable.get("given")\nVariable.get("optional", "a")\n'
    'def work(): Variable.get("in_code")\n'
    + template(
        "{{ var.value.a }} {{ var.json.b.c }} {{ var.value.get('d', 1) }} {{ var.value.given }} {{ conn.e.host }}"
    ),
    "named_by_a_variable": dag("pass", "f\"etl_{Variable.get('stage')}\""),
    "cannot_be_guessed": '["mon"].index(Variable.get("day"))',
    "waived_by_comment": "# dagtest: ignore[exit, netwrk]\nsys.exit(1)",
}
# None of these has both of the words that safe mode looks for.
PASSED_OVER = {
    "by_function": "from house import nightly\npipeline = nightly('by_function')",
    "by_module": "import house as h\nfor name in ['by_module']:\n    globals()[name] = h.nightly(name)",
    "by_object": "from house import builder\ndef build(): return builder.build('by_object')\nit = build()",
    "by_decorator": "from house import *\n@flow\ndef by_decorator(): pass\nby_decorator()",
    "by_mistake": "from house import nightly\nit = nightly('by_mistake', 1)",
    "by_library": "from installed_maker import make\nit = make('by_library')",
}
LEAVES_A_MARK = "open(__file__ + '.ran', 'w')\n"
NEVER_RUN = {
    "tool": "import mimetypes as m\nfrom house import LIMIT\nm.build = list\nm.build()\n" + LEAVES_A_MARK,
    "main_guard": "from house import nightly\nif __name__ == '__main__': nightly('a')\n" + LEAVES_A_MARK,
    "clears": "from adopted import pipeline\npipeline.clear()\n" + LEAVES_A_MARK,
}
HELPERS = {
    "dags/house.py": "from airflow.providers.common.compat.sdk import DAG, dag\nLIMIT = 1\n"
    "def nightly(name): return DAG(name, schedule=None)\ndef flow(function): return dag(schedule=None)(function)\n"
    "class Builder:\n    def build(self, name): return nightly(name)\nbuilder = Builder()",
    "dags/adopted.py": "from house import nightly\npipeline = nightly('adopted')",
    "dags/registers_itself.py": "from house import nightly\nwith nightly('registers_itself'): pass",
    "dags/add_root.py": "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/..')",
    "include/tools.py": "",
    "dags/alerts.py": "from airflow.providers.common.compat.notifier import BaseNotifier\n"
    "class Alert(BaseNotifier):\n    template_fields, channel = ('text', 'channel'), 'ops'\n"
    "    def __init__(self, text):\n        super().__init__()\n        self.text = text\n"
    "    def notify(self, _): pass\n"
    + (
        "from airflow.timetables.assets import AssetOrTimeSchedule as S\nOrTime = lambda t, a: S(timetable=t, assets=a)"
        if since(3)
        else "from airflow.timetables.datasets import DatasetOrTimeSchedule as S\n"
        "OrTime = lambda t, a: S(timetable=t, datasets=a)"
    ),
    "fixtures/pools.yaml": POOLS,
    "dags/flow.yml": "flow:\n  tasks:\n    a: {}",
    "dags/pod.yml": "tolerations:\n  - operator: Exists",
    # Logs as dag-factory does.
    "config/dagfactory/__init__.py": "import logging, pathlib\ndef load(name):\n    try: {}['operator']\n"
    "    except Exception:\n"
    "        logging.exception('Failed to load dag from %s', pathlib.Path(__file__).parents[2] / 'dags' / name)",
    "../site/installed_maker.py": "from airflow import DAG\ndef make(name): return DAG(name, schedule=None)",
    **{f"dags/{name}.py": source for name, source in (PASSED_OVER | NEVER_RUN).items()},
}
OTHER_FILES = {
    "dags/broken_helper.py": "1 / 0",
    "dags/good.sh": "echo {{ ds }}",
    "dags/bad.sh": "echo {{ nope }}",
    "dags/ignored.py": "import airflow, no_such_dag_module",
    "dags/.airflowignore": "ignored.py",
    "fixtures/variables.yaml": "given: 1",
    "config/airflow_local_settings.py": "def get_dagbag_import_timeout(dag_file_path):\n"
    "    return 0.5 if 'hangs' in dag_file_path else 120",
    "plugins/extra.py": "import os\nfrom airflow.plugins_manager import AirflowPlugin\ndef shout(_): os._exit(1)\n"
    "from airflow.timetables.simple import OnceTimetable\nclass Never(OnceTimetable): pass\n"
    "class Extra(AirflowPlugin):\n    name, macros, timetables = 'extra', [shout], [Never]",
    "fixtures/http/replayed/default.yaml": "version: 1\nexchanges:\n"
    "- {request: {method: GET, url: 'http://config.invalid/a'}, response: {status: 200}}",
}


def write(root, dags, helpers=()):
    files = {f"dags/{name}.py": HEAD + source for name, source in dags.items()} | OTHER_FILES | dict(helpers)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Project.from_settings(root, {})


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    sources = {name: case[0] for name, case in (FAULTY | FAULTY_ON_3).items()} | SOUND
    root = tmp_path_factory.mktemp("a b") / "repo"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(root.parent / "site"))
        result = check_project(write(root, sources, HELPERS))
    names = {*sources, *PASSED_OVER, "house", "adopted", "registers_itself"}
    assert {file.file for file in result.files} - {"dags/alerts.py"} == {f"dags/{name}.py" for name in names}
    assert list(root.rglob("*.ran")) == []
    return {file.file[5:-3]: file for file in result.files}


def assert_found(file, name, line, words):
    [finding] = file.findings
    assert (finding.name, finding.file) == (name, file.file)
    assert words in str(finding)
    assert "Fix: " in str(finding)
    assert line is None or finding.line == FIRST_LINE + line - 1


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_found(checked, name):
    assert_found(checked[name], *FAULTY[name][1:])


@pytest.mark.parametrize("name", FAULTY_ON_3)
def test_what_airflow_3_took_away_is_a_fault_only_there(checked, name):
    if since(3):
        assert_found(checked[name], *FAULTY_ON_3[name][1:])
    else:
        assert checked[name].findings == []


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_file_raises_no_alarm(checked, name):
    assert checked[name].findings == []
    assert checked[name].shapes or name in ("cannot_be_guessed", "waived_by_comment")


@pytest.mark.parametrize("name", PASSED_OVER)
def test_a_dag_that_safe_mode_passes_over_is_found(checked, name):
    assert_found(checked[name], "safe-mode", None, "Nor does it import" if name == "by_mistake" else repr(name))


def test_a_dag_that_a_dag_file_imports_is_not_passed_over(checked):
    assert checked["adopted"].findings == checked["registers_itself"].findings == []


@pytest.mark.any_airflow
@pytest.mark.parametrize(
    ("file", "python_path", "is_importable"),
    [
        ("Dockerfile", "", False),
        (".astro/config.yaml", "", True),
        ("airflow_settings.yaml", "", True),
        ("lib/a.py", ".", True),
        ("lib/a.py", "/opt/airflow/lib:/opt/airflow", True),
        ("lib/a.py", "/opt/airflow/dags:lib", False),
    ],
)
def test_some_deployments_import_from_the_root(repo, file, python_path, is_importable):
    repo.write(file, "")
    project = Project.from_settings(repo.root, {"dagtest_env": f"PYTHONPATH={python_path}", "pythonpath": "."})

    assert off_path(project) == (set() if is_importable else {repo.root})


def test_what_has_no_fixture_is_a_note(checked):
    file = checked["needs_fixtures"]

    assert (file.variables, file.connections) == ({"count", "in_code", "a", "b"}, {"e"})
    assert "[note] The variable 'optional' is not in fixtures/variables.yaml." in "\n".join(map(str, file.notes))
    assert "not checked: it needs a fixture for 'day'" in checked["cannot_be_guessed"].notes[0].cause
    assert "'mine', which is not among" in checked["references"].notes[0].cause


def test_a_waiver_is_counted_and_a_mistyped_one_is_noted(checked):
    assert checked["waived_by_comment"].waived == 1
    assert "Did you mean 'network'?" in checked["waived_by_comment"].notes[0].cause


def test_a_params_schema_is_checked_once(repo, mocker):
    repo.session.parser.files()
    from airflow.providers.common.compat.sdk import Param

    real = mocker.Mock()
    mocker.patch("jsonschema.Draft202012Validator.check_schema", classmethod(real))

    with WHILE_CHECKING.apply():
        assert [Param(n, type="integer").resolve() for n in range(3)] == [0, 1, 2]
    assert real.call_count == 1


def on_github(repo, *args):
    return repo.python("-m", *args, env={"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(repo.root.parent)})


@pytest.mark.any_airflow
def test_the_command_outlives_files_that_kill_their_process(repo):
    stubborn = "while True:\n    try: time.sleep(9)\n    except BaseException: pass"
    sound = {f"sound_{i}": template("{{ ds }}") for i in range(50)}
    write(repo.root, {"a_hangs": stubborn, "b,dies": "os._exit(0)", "z": template("{{ 5 %\n nope }}"), **sound})

    done = on_github(repo, "dagtest", "check")

    assert done.returncode == 1
    assert f"dags/a_hangs.py:{FIRST_LINE + 1}: [hang]" in done.stdout
    assert f"::error file=repo/dags/b%2Cdies.py,line={FIRST_LINE},title=dagtest exit::Importing this" in done.stdout
    assert "is undefined.%0AFix: " in done.stdout
    assert done.stdout.endswith("53 files, 51 DAGs, 3 findings, 0 notes\n")
    assert "Checked 50/53 files" in done.stdout


@pytest.mark.any_airflow
def test_the_command_exits_0_for_sound_files_and_2_with_no_dags_folder(repo):
    (repo.root / "dags").rmdir()
    assert on_github(repo, "dagtest", "check").returncode == 2
    write(repo.root, {"good": template("{{ var.value.a }}"), "bad": "sys.exit()"})

    done = on_github(repo, "dagtest", "check", "dags/good.py")

    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "1 file, 1 DAG, 0 findings, 1 note")


@pytest.mark.any_airflow
def test_one_line_makes_a_test_of_each_file(repo):
    hidden = {"dags/hidden.py": "from good import make\nit = make('hidden')"}
    write(repo.root, {"good": template("{{ ds }}"), "bad": template("{{ nope }}"), "dies": "os._exit(0)"}, hidden)
    repo.write("test_dags.py", "from dagtest.checks import test_dag_file  # noqa: F401")

    output = on_github(repo, "pytest", "-v").stdout

    assert "test_dags.py::test_dag_file[dags/good.py] " in output
    assert "3 failed, 1 passed" in output
    assert "dags/hidden.py:2: [safe-mode]" in output
    assert f"\ndags/bad.py:{FIRST_LINE + 1}: [template]" in output
    assert f"\n::error file=repo/dags/bad.py,line={FIRST_LINE + 1}," in output
