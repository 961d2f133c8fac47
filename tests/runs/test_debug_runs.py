"""`python dags/NAME.py` works for each example, from any folder."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("harry_potter", "Unlocked: The Goblet of Fire"),
        ("find_the_iss", "The International Space Station is over"),
        ("find_activity", "Today you will: "),
        ("connection_details", "The file is named reports_"),
        ("word_count", "has 11 words"),
        ("weather_dashboard", "post_to_dashboard"),
    ],
)
def test_the_file_runs_as_a_script(pytestconfig, tmp_path, name, shown):
    env = {key: value for key, value in os.environ.items() if not key.startswith("AIRFLOW")}
    env["AIRFLOW_VAR_ACTIVITY_FILE"] = str(tmp_path / "activities.txt")
    script = pytestconfig.rootpath / "dags" / f"{name}.py"

    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)

    assert done.returncode == 0, done.stdout + done.stderr
    assert shown in done.stdout
