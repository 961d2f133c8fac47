"""`dagtest diff`: what changed between two reports."""

import argparse
from pathlib import Path

EXAMPLES = """examples:
  dagtest diff base/runs.json head/runs.json
  dagtest diff reports/2.11.2 reports/3.4.1
"""


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "diff",
        help="compare two reports",
        description="Compare the DAGs and runs in two reports made with --dagtest-report. Exits 1 if they differ.",
        epilog=EXAMPLES,
    )
    parser.add_argument("a", metavar="A", type=Path, help="the earlier runs.json, or its folder")
    parser.add_argument("b", metavar="B", type=Path, help="the later one")
    parser.set_defaults(handler=_diff)


def _diff(args: argparse.Namespace) -> int:
    from dagtest.report.diff import differences
    from dagtest.report.records import load

    a, b = load(args.a), load(args.b)
    if not (lines := differences(a, b)):
        print("No differences.")
        return 0
    print(f"--- {args.a} (Airflow {a['airflow']})\n+++ {args.b} (Airflow {b['airflow']})")
    print("\n".join(lines).encode(errors="backslashreplace").decode())
    return 1
