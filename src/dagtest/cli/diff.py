"""`dagtest diff`: what changed between two reports."""

from pathlib import Path

from dagtest.report.diff import differences
from dagtest.report.records import load


def main(a: Path, b: Path) -> int:
    old, new = load(a), load(b)
    if not (lines := differences(old, new)):
        print("No differences.")
        return 0
    print(f"--- {a} (Airflow {old['airflow']})\n+++ {b} (Airflow {new['airflow']})")
    print("\n".join(lines).encode(errors="backslashreplace").decode())
    return 1
