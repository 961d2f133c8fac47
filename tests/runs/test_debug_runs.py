"""`python dags/NAME.py` works for each example, from any folder."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

SHOWN = {
    "harry_potter": "Unlocked: The Goblet of Fire",
    "find_the_iss": "The International Space Station is over",
    "find_activity": "Today you will: ",
    "connection_details": "The file is named reports_",
    "word_count": "has 11 words",
    "weather_dashboard": "post_to_dashboard",
}


def test_each_file_runs_as_a_script(pytestconfig, tmp_path):
    env = {key: value for key, value in os.environ.items() if not key.startswith("AIRFLOW")}
    env["AIRFLOW_VAR_ACTIVITY_FILE"] = str(tmp_path / "activities.txt")

    def run(name):
        script = pytestconfig.rootpath / "dags" / f"{name}.py"
        return subprocess.run(
            [sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
        )

    with ThreadPoolExecutor(os.cpu_count()) as pool:  # Each has to import Airflow, which takes a while.
        for shown, done in zip(SHOWN.values(), pool.map(run, SHOWN), strict=True):
            assert done.returncode == 0, done.stdout + done.stderr
            assert shown in done.stdout
