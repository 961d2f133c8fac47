"""`nox` runs every gate, `nox -j auto` on every core. `nox -s "tests(3.4.1)" -- -k NAME` picks a version and tests."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2026.12.24"
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

PYTHON = Path(__file__).with_name(".python-version").read_text().strip()  # The newest that Airflow supports.
OLDEST_PYTHON, NEXT_PYTHON = "3.11", "3.15"
# For the Airflow versions that do not run on PYTHON. Between them, they try each Python that dagtest supports.
OLDER_PYTHONS = {"2.10.5": OLDEST_PYTHON, "2.11.2": OLDEST_PYTHON, "3.0.6": "3.12", "3.1.8": "3.13"}
# pyenv offers only the versions that are switched on.
for folder in Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob("versions/3.1[1-9].*/bin"):
    os.environ["PATH"] += f"{os.pathsep}{folder}"

# Each version with the limits that it needs beyond its own metadata. Without them it installs, but does not work.
AIRFLOW = {
    "2.10.5": ["cryptography<47", "universal-pathlib<0.3"],
    "2.11.2": ["cryptography<47"],
    "3.0.6": ["cryptography<47", "fastapi<0.118", "cadwyn<6", "universal-pathlib<0.3"],
    "3.1.8": ["cryptography<47"],
    "3.2.2": ["fastapi<0.137", "cadwyn==7.0.0", "svcs<26"],
    "3.3.2": [],
    "3.4.1": [],
}
OLDEST, *_, NEWEST = AIRFLOW
EACH_MAJOR = ["2.11.2", NEWEST]
SERVICES = ["requirements.txt", "tests/services/requirements.txt"]
SERVICES_LIMITS = {
    "2.11.2": ["pandas<2.2", "pyarrow<26"],  # For Airflow 2's SQLAlchemy, and for that pandas's numpy.
    NEWEST: [],
}
TOOLS = "constraints/tools.txt"
BROWSER_DRIVER = "playwright==1.66.1"  # It drives the system's Chromium, for tests that run on the newest Airflow only.
REPORTS = Path("build/reports")
COVERAGE = Path("build/coverage").absolute()


def for_each(versions):
    pairs = [nox.param(OLDER_PYTHONS.get(version, PYTHON), version, id=version) for version in versions]
    return nox.parametrize("python, airflow", pairs)


def install(session, airflow, *more):
    session.install("-r", "requirements.txt", "-c", f"constraints/airflow-{airflow}.txt", *more)


def measured(data, *options):
    """The command for a Python whose coverage goes to that folder."""
    shutil.rmtree(COVERAGE / data, ignore_errors=True)
    (COVERAGE / data).mkdir(parents=True)
    return ["coverage", "run", f"--data-file={COVERAGE / data / '.coverage'}", *options]


def run_tests(session, airflow, name):
    install(session, airflow, *[BROWSER_DRIVER] * (name == NEWEST))
    if session.posargs:
        session.run("pytest", "-o", "testpaths=tests/unit tests/structure tests/runs tests/harness", *session.posargs)
        return
    gate = ["--dagtest-cov", "--dagtest-cov-fail-under=100", f"--dagtest-report={REPORTS / name}"]
    chosen = [] if name == NEWEST else ["-m", "not any_airflow"]
    suites = [
        (f"dags/{name}", ["--branch", f"--source={Path('dags').absolute()}"], gate),
        (f"package/{name}", ["--source=dagtest"], ["tests/harness", *chosen]),
        # The scheduler cases are a project of their own, with their own dags folder.
        (f"package/{name}-fidelity", ["--source=dagtest"], ["tests/fidelity"]),
    ]
    for data, measure, args in suites:
        # Measuring nearly doubles the time, so only one Airflow 2 and one 3 pay for it.
        command = measured(data, *measure) if name in EACH_MAJOR else ["python"]
        session.run(*command, "-m", "pytest", "-q", *args)
    if name in EACH_MAJOR:
        session.run("pytest", "-q", "tests/fidelity", env={"DAGTEST_SHORTCUTS": "off"})


@nox.session(allow_parallel=True)
def lint(session):
    """Style, the package's one-way layers, and the workflows if actionlint is installed."""
    session.install("-c", TOOLS, "ruff", "import-linter")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "src"})
    if shutil.which("actionlint"):
        session.run("actionlint", external=True)
    else:
        session.warn("actionlint is not installed, so the workflows were not checked.")


@nox.session(python=PYTHON, allow_parallel=True)
def types(session):
    """mypy on the package."""
    install(session, NEWEST, "-c", TOOLS, "mypy", "types-PyYAML")
    session.run("mypy")


@nox.session(allow_parallel=True)
@for_each(reversed(AIRFLOW))  # The newest takes longest, so it starts first.
def tests(session, airflow):
    """The DAGs' tests and dagtest's own, on one Airflow version."""
    run_tests(session, airflow, airflow)


@nox.session(allow_parallel=True)
@for_each(EACH_MAJOR)
def services(session, airflow):
    """The stand-ins' tests and the example that uses them, with every extra. Run .ci/system-packages first."""
    session.install(*(f"--requirement={each}" for each in SERVICES), "-c", f"constraints/services-{airflow}.txt")
    python = measured(f"package/services-{airflow}", "--source=dagtest")
    session.run(*python, "-m", "pytest", "-q", "tests/services", *session.posargs)
    if not session.posargs:
        session.run(*python, "-m", "pytest", "-q", "examples/warehouse")
        # Only this session has the libraries that these need.
        session.run(*python, "-m", "pytest", "-q", "tests/harness/test_files.py", "-k", "writes_in_c")
        session.run("pytest", "-q", "tests/harness/test_patches.py")  # Only here are the providers' targets installed.


@nox.session(python=NEXT_PYTHON, download_python="never", allow_parallel=True)
def next_python(session):
    """The tests on the newest Airflow with the Python that it does not support yet, where that is installed."""
    run_tests(session, NEWEST, f"python{NEXT_PYTHON}")


@nox.session(python=PYTHON, allow_parallel=True)
def simulation(session):
    """The simulation's own tests, with no Airflow installed."""
    session.install("-c", f"constraints/airflow-{NEWEST}.txt", "-e", ".")
    session.run("pytest", "-q", "tests/simulation")


@nox.session(python=OLDEST_PYTHON, allow_parallel=True)
def lowest(session):
    """The oldest Airflow, with the lowest version of each package that pyproject.toml allows."""
    session.install("-r", "requirements.txt", "-c", "constraints/lowest.txt")
    session.run("pytest", "-q")
    session.run("pytest", "-q", "tests/fidelity")
    # The tests that lean on those packages. The others run on this Airflow in `tests`.
    topics = "clock or recording or report or watch or fixture_values or patches or spans"
    session.run("pytest", "-q", "tests/harness", "-k", topics)


@nox.session(reuse_venv=False, allow_parallel=True)
@for_each(EACH_MAJOR)
def installs(session, airflow):
    """A newcomer's way in, beside a bare Airflow: from a wheel and from a git URL, through init to a green pytest."""
    session.install("-c", f"constraints/airflow-{airflow}.txt", "apache-airflow")
    built = Path(session.create_tmp()).absolute()
    session.run("uv", "build", "--quiet", "--wheel", f"--out-dir={built}", external=True)
    unmoved = f"from importlib.metadata import version; assert version('apache-airflow') == {airflow!r}"
    for source in (next(built.glob("*.whl")), f"git+{Path.cwd().as_uri()}"):
        session.install("--reinstall-package=dagtest", str(source))
        with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
            session.run("python", "-c", unmoved)
            session.run("dagtest", "init")
            session.run("pytest", "-q", "--dagtest-report=report")
            session.run("dagtest", "run", "hello")


@nox.session
def coverage(session):
    """Combines Airflow 2 and 3: every line and branch of dags/, and 90% of the package's lines."""
    session.install("-c", f"constraints/airflow-{NEWEST}.txt", "coverage")
    for part, least in {"dags": 100, "package": 90}.items():
        data = f"--data-file={COVERAGE / part / '.coverage'}"
        folders = sorted(path for path in (COVERAGE / part).glob("*") if path.is_dir())
        if not folders:
            session.error("There is nothing to combine. Run `nox -s tests services` first.")
        session.run("coverage", "combine", "--quiet", "--keep", data, *folders)
        session.run("coverage", "report", data, f"--fail-under={least}")


@nox.session(python=PYTHON)
def diff(session):
    """How the same tests behaved from each Airflow version to the next. Differences do not fail it."""
    session.install("-c", f"constraints/airflow-{NEWEST}.txt", "-e", ".")
    reports = [path for version in AIRFLOW if (path := REPORTS / version / "runs.json").exists()]
    for older, newer in itertools.pairwise(reports):
        session.run("dagtest", "diff", older, newer, success_codes=[0, 1])


@nox.session(default=False, venv_backend="none")
def lock(session):
    """Renews the lock files in constraints/. Arguments go to `uv pip compile`."""
    compile_ = ["uv", "pip", "compile", "--quiet", "--universal", f"--python-version={OLDEST_PYTHON}", "--upgrade"]
    compile_ += ["--no-header", "--no-annotate", "--no-emit-package=dagtest", *session.posargs]
    wanted = Path(session.create_tmp()) / "wanted.in"
    for version, limits in AIRFLOW.items():
        wanted.write_text("\n".join([f"apache-airflow=={version}", *limits]))
        session.run(*compile_, "requirements.txt", "-c", wanted, "-o", f"constraints/airflow-{version}.txt")
    for version, limits in SERVICES_LIMITS.items():
        wanted.write_text("\n".join([f"apache-airflow=={version}", *AIRFLOW[version], *limits]))
        session.run(*compile_, *SERVICES, "-c", wanted, "-o", f"constraints/services-{version}.txt")
    # The lowest version of each of dagtest's own dependencies that the oldest Airflow can live with.
    wanted.write_text(f"apache-airflow=={OLDEST}")
    pins = session.run(*compile_, "--resolution=lowest-direct", "pyproject.toml", wanted, silent=True).splitlines()
    ours = tuple(each.partition(">=")[0] + "==" for each in nox.project.load_toml()["project"]["dependencies"])
    wanted.write_text("\n".join([wanted.read_text(), *AIRFLOW[OLDEST], *(pin for pin in pins if pin.startswith(ours))]))
    session.run(*compile_, "requirements.txt", "-c", wanted, "-o", "constraints/lowest.txt")
    wanted.write_text("import-linter\nmypy\nruff\ntypes-PyYAML\n")
    session.run(*compile_, "--no-deps", wanted, "-o", TOOLS)


@nox.session(python=PYTHON, default=False)
def record(session):
    """Renews the examples' happy paths from the live services that are only read."""
    install(session, NEWEST)
    # weather_dashboard is left out, because it posts.
    happy_paths = {"find_activity": "test_each_run_adds_a_line"}
    if {"AIRFLOW_CONN_MY_GITHUB_CONN", "AIRFLOW_CONN_BIGDATACLOUD_CONN"} <= os.environ.keys():
        happy_paths["find_the_iss"] = "test_finds_the_station_once_a_commit_asks"
    else:
        session.warn("find_the_iss is left out: set AIRFLOW_CONN_MY_GITHUB_CONN and AIRFLOW_CONN_BIGDATACLOUD_CONN.")
    for dag_id, test in happy_paths.items():
        # dagtest never records over a written file, so it is put aside until a recording has taken its place.
        recording = Path(f"fixtures/http/{dag_id}/default.yaml")
        aside = recording.rename(recording.with_suffix(".old"))
        try:
            session.run("pytest", "--dagtest-record", f"tests/runs/test_{dag_id}.py::{test}")
        finally:
            if recording.exists():
                aside.unlink()
            else:
                aside.rename(recording)


@nox.session(default=False)
@for_each(AIRFLOW)
def fidelity(session, airflow):
    """Compares dagtest with a real scheduler. Needs PostgreSQL's server programs."""
    install(session, airflow)
    session.run("python", "tests/fidelity/record.py", *session.posargs)


@nox.session(default=False)
@for_each(EACH_MAJOR)
def bench(session, airflow):
    """Times dagtest beside its peers."""
    install(session, airflow)
    session.run("python", "benchmarks/bench.py", *session.posargs)
