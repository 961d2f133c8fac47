"""How large a report of 1,000 runs is, and how soon its page shows. Needs playwright, and Chromium on the PATH."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

DAG_FILE = """\
from datetime import datetime

from airflow.providers.common.compat.sdk import DAG, task

with DAG("hourly", start_date=datetime(2025, 1, 1), schedule="@hourly", catchup=True):

    @task
    def step(rows, ts=None):
        for line in range(3):
            print(f"{ts}: batch {line} is loaded")
        return {"at": ts}

    rows = None
    for _ in range(10):
        rows = step(rows)
"""
TEST_FILE = """\
def test_span(run_span):
    assert len(run_span("hourly", "2025-01-01", "2025-02-11T15:00")) == 1000
"""
PLACES = {"the overview": "", "the grid, with a task open": "test=test_it.py::test_span&run=999&task=step"}
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def seconds_to_open(browser, address):
    tab = browser.new_page()
    start = time.perf_counter()
    tab.goto(address)
    tab.wait_for_function("document.querySelector('main .card')")
    tab.evaluate(PAINTED)
    took = time.perf_counter() - start
    tab.close()
    return took


def main(root):
    (root / "dags").mkdir()
    for name, text in {"dags/hourly.py": DAG_FILE, "test_it.py": TEST_FILE, "pytest.ini": "[pytest]\n"}.items():
        (root / name).write_text(text)
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--dagtest-report=out"], cwd=root, check=True)
    for path in sorted((root / "out").iterdir()):
        print(f"{path.name}: {path.stat().st_size / 1e6:.2f} MB")
    with sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        for name, place in PLACES.items():
            times = [seconds_to_open(browser, f"{(root / 'out/index.html').as_uri()}#{place}") for _ in range(5)]
            print(f"{name}: median {statistics.median(times):.2f} s, slowest {max(times):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
