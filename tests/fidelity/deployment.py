"""A real Airflow on loopback, with a PostgreSQL server of its own, for as long as a `with` block lasts."""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import sqlalchemy
import yaml
from cases import AIRFLOW

AIRFLOW_3 = not AIRFLOW.startswith("2.")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def postgres_programs():
    """Debian keeps the server's programs off the PATH."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        sys.exit("PostgreSQL's initdb was not found. Install the system's postgresql package.")
    return Path(initdb).resolve().parent


class Deployment(contextlib.ExitStack):
    def __init__(self, dags: Path, home: Path):
        super().__init__()
        self.dags, self.home, self.notes = dags, home, home / "notes"
        self.services = {}

    def start(self):
        self.notes.touch()
        port = free_port()
        self._configure(self._start_postgres(), port)
        shutil.copytree(self.dags.with_name("config"), self.home / "config")
        for command in (["db", "migrate"], ["dags", "reserialize"]):
            # In Airflow 3.0 this command, unlike the DAG processor, does not put the dags folder on the path.
            if self._airflow(*command, cwd=self.dags).wait():
                sys.exit(f"airflow {' '.join(command)} failed")
        for name, size in yaml.safe_load((self.dags.with_name("fixtures") / "pools.yaml").read_text()).items():
            pool = {"include_deferred": False} | (size if isinstance(size, dict) else {"slots": size})
            self.rows(
                "insert into slot_pool (pool, slots, include_deferred) values (:name, :slots, :include_deferred)",
                name=name,
                **pool,
            )
        # The log servers listen on every interface, so they stay off.
        services = [["scheduler", "--skip-serve-logs"], ["triggerer", "--skip-serve-logs"]]
        for command in services + ([["api-server"], ["dag-processor"]] if AIRFLOW_3 else []):
            self.services[command[0]] = self._airflow(*command)
        self.wait_until(
            lambda: len(self.rows("select 1 from job where job_type in ('SchedulerJob', 'TriggererJob')")) == 2
        )
        if AIRFLOW_3:
            self.api = self.enter_context(
                httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
            )
            self.wait_until(self._log_in)

    def rows(self, sql, **values):
        with self.database.begin() as connection:
            result = connection.execute(sqlalchemy.text(sql), values)
            return result.mappings().all() if result.returns_rows else []

    def check_services(self):
        for name, process in self.services.items():
            if process.poll() is not None:
                sys.exit(f"{name} has stopped")

    def wait_until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            self.check_services()
            if time.monotonic() > deadline:
                sys.exit(f"Airflow was not ready within {seconds} s")
            time.sleep(1)

    def trigger(self, dag_id, date, conf, variables):
        """Does what the Trigger button does, and returns the run's id."""
        from airflow.models import Variable
        from pendulum import parse

        if AIRFLOW_3:
            entities = [{"key": key, "value": value} for key, value in variables.items()]
            actions = [{"action": "create", "entities": entities, "action_on_existence": "overwrite"}]
            if entities:
                self.api.patch("/api/v2/variables", json={"actions": actions}).raise_for_status()
            reply = self.api.post(f"/api/v2/dags/{dag_id}/dagRuns", json={"logical_date": date, "conf": conf})
            return reply.raise_for_status().json()["dag_run_id"]

        from airflow.api.common.trigger_dag import trigger_dag

        for key, value in variables.items():
            Variable.set(key, value)
        return trigger_dag(dag_id, conf=conf, execution_date=parse(date)).run_id

    def clear(self, dag_id, run_id, task_ids):
        """Does what the Clear button does, on those tasks and all below them. With none, on the run."""
        if AIRFLOW_3:
            options = {"dag_run_id": run_id, "task_ids": task_ids, "include_downstream": True, "reset_dag_runs": True}
            where, options = ("clearTaskInstances", options) if task_ids else (f"dagRuns/{run_id}/clear", {})
            body = options | {"dry_run": False, "only_failed": False}
            self.api.post(f"/api/v2/dags/{dag_id}/{where}", json=body).raise_for_status()
            return

        from airflow.models.serialized_dag import SerializedDagModel

        dag = SerializedDagModel.get(dag_id).dag
        (dag.partial_subset(task_ids, include_downstream=True, include_upstream=False) if task_ids else dag).clear()

    def backfill(self, dag_id, start, end):
        """On Airflow 2 it is a command, whose process is given back."""
        if not AIRFLOW_3:
            file = self.rows("select fileloc from dag where dag_id = :id", id=dag_id)[0]["fileloc"]
            return self._airflow("dags", "backfill", dag_id, "-s", start, "-e", end, "--subdir", file)
        # A DAG that depends on its past is refused with the default, which is to run nothing again.
        wanted = {"dag_id": dag_id, "from_date": start, "to_date": end, "reprocess_behavior": "failed"}
        self.api.post("/api/v2/backfills", json=wanted).raise_for_status()
        return None

    def task_instances(self):
        """The last try of each, by (dag_id, run_id), as (task_id, map_index, state, tries, output)."""
        from airflow.utils.json import XComDecoder

        # Airflow 3.4 keeps a row for each try, and ties XComs to that row.
        if sqlalchemy.inspect(self.database).has_table("xcom_v2"):
            index, xcoms = "region_index", "xcom_v2 x on x.task_instance_id = t.id"
        else:
            index = "map_index"
            xcoms = (
                "xcom x on (x.dag_id, x.run_id, x.task_id, x.map_index) = (t.dag_id, t.run_id, t.task_id, t.map_index)"
            )
        runs = {}
        for row in self.rows(
            f"select t.*, x.value from task_instance t left join {xcoms} and x.key = 'return_value' order by try_number"
        ):
            if row.get("working_set", True):
                stored = json.dumps(row["value"]) if AIRFLOW_3 else bytes(row["value"] or b"null")
                task = row["task_id"], row[index], row["state"], row["try_number"], json.loads(stored, cls=XComDecoder)
                runs.setdefault((row["dag_id"], row["run_id"]), []).append(task)
        return runs

    def raced_dags(self):
        """Those with a task that the scheduler failed by mistake, on late news of the task's previous worker."""
        late_news = r"<TaskInstance: (\w+)\.[^>]*> finished with state success, but .* is (?:queued|running)"
        return set(re.findall(late_news, (self.home / "scheduler.log").read_text()))

    def _start_postgres(self):
        programs, port, password = postgres_programs(), free_port(), secrets.token_hex()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fidelity-postgres-")))
        (folder / "password").write_text(password)
        # PostgreSQL refuses to run as root.
        user = "postgres" if os.geteuid() == 0 else None
        if user:
            shutil.chown(folder, user)

        def run(program, *args):
            command = [programs / program, "-D", "data", *args]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "airflow", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k '' -c fsync=off -c max_connections=300"
        run("pg_ctl", "-l", "log", "-o", options, "start")
        self.callback(run, "pg_ctl", "-m", "immediate", "stop")
        url = f"postgresql+psycopg2://airflow:{password}@127.0.0.1:{port}/postgres"
        self.database = sqlalchemy.create_engine(url)
        return url

    def _configure(self, database_url, port):
        """Sets this process's environment, which the services inherit. No Airflow setting of the user's survives."""
        for name in [
            name for name in os.environ if name.startswith(("AIRFLOW", "PYTHONPATH")) or name.lower().endswith("_proxy")
        ]:
            del os.environ[name]
        parser = "DAG_PROCESSOR" if AIRFLOW_3 else "SCHEDULER"
        settings = {
            "DATABASE__SQL_ALCHEMY_CONN": database_url,
            "CORE__DAGS_FOLDER": self.dags,
            "CORE__PLUGINS_FOLDER": self.dags.with_name("plugins"),
            "CORE__LOAD_EXAMPLES": False,
            "CORE__EXECUTOR": "LocalExecutor",
            "CORE__PARALLELISM": 16,
            "CORE__FERNET_KEY": "",
            "CORE__HOSTNAME_CALLABLE": "socket.gethostname",
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": True,
            "API__HOST": "127.0.0.1",
            "API__PORT": port,
            "API__BASE_URL": f"http://127.0.0.1:{port}",
            "API_AUTH__JWT_SECRET": secrets.token_hex(),
            "API_AUTH__JWT_ISSUER": "fidelity",  # Airflow 3.0 cannot sign a token without one.
            # The rest only spares a small machine, or allows for a busy one.
            f"{parser}__MIN_FILE_PROCESS_INTERVAL": 40,
            "CORE__DAGBAG_IMPORT_TIMEOUT": 300,
            "SCHEDULER__TRIGGER_TIMEOUT_CHECK_INTERVAL": 3,
            "WORKERS__EXECUTION_API_TIMEOUT": 60,
        }
        os.environ.update(
            {f"AIRFLOW__{name}": str(value) for name, value in settings.items()},
            AIRFLOW_HOME=str(self.home),
            CASE_NOTES=str(self.notes),
            PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        )

    def _airflow(self, *command, cwd=None):
        with (self.home / f"{command[0]}.log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "airflow", *command],
                cwd=cwd or self.home,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(_stop, process)
        return process

    def _log_in(self):
        try:
            token = self.api.get("/auth/token").raise_for_status().json()["access_token"]
        except httpx.TransportError:
            return False
        self.api.headers["Authorization"] = f"Bearer {token}"
        return True


def _stop(process):
    """Kills the whole tree, since tasks and DAG parsers start process groups of their own."""
    import psutil

    if process.poll() is None:
        process.send_signal(signal.SIGSTOP)
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()
