"""`dagtest init`: writes what a DAG repository lacks for a green gate."""

import argparse
from pathlib import Path

EXAMPLES = """examples:
  dagtest init
  dagtest init --dags airflow/pipelines
"""


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "init",
        help="set up a DAG repository",
        description="Write the settings, fixtures, tests, noxfile and workflow that are missing. No file is changed.",
        epilog=EXAMPLES,
    )
    parser.add_argument("--dags", metavar="DIR", type=Path, help="the dags folder (default: looked for)")
    parser.set_defaults(handler=_init)


def _init(args: argparse.Namespace) -> int:
    from dagtest.cli.adoption import adopt

    adopt(Path.cwd(), args.dags)
    return 0
