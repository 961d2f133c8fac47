"""The `dagtest` command."""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from dagtest.errors import DagtestError

_COMMANDS = ("run", "check", "watch", "diff", "init", "new")
_EXAMPLES = """examples:
  dagtest init                     set up tests in this DAG repository
  dagtest run dags/etl.py          run a DAG offline, and show each task's log
  dagtest check                    find faults in every DAG file, with no tests
  dagtest watch                    run the affected tests each time that a file is saved

Exit 0 is good, 1 is a finding or a failed run, 2 is wrong use."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dagtest",
        description="Test Apache Airflow DAGs offline, with a real scheduler's verdict.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"dagtest {version('dagtest')}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name in _COMMANDS:
        importlib.import_module(f"{__name__}.{name}").add_to(commands)
        commands.choices[name].formatter_class = parser.formatter_class
    args = parser.parse_args(argv)
    return exit_code(lambda: args.handler(args))


def exit_code(command: Callable[[], int]) -> int:
    try:
        return command()
    except DagtestError as error:
        print(f"dagtest: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
