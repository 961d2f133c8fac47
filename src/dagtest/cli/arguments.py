"""The commands and their options. Each command is the function `main` of the module with its name."""

import argparse
import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dagtest.cli.scaffold import template


def parse(argv: list[str]) -> argparse.Namespace:
    texts = dict(re.findall(r"(?ms)^\[(\w+)\]\n(.*?)(?=^\[|\Z)", template("help")))

    def described(name: str) -> dict[str, Any]:
        text, _, examples = texts[name].partition("\n\n")
        return {"description": text, "epilog": examples, "formatter_class": argparse.RawDescriptionHelpFormatter}

    def command(name: str, **options: Any) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=texts[name].partition(".")[0], **described(name), **options)

    parser = argparse.ArgumentParser(prog="dagtest", **described("dagtest"))
    parser.add_argument("--version", action="version", version=f"dagtest {version('dagtest')}")
    commands = parser.add_subparsers(title="commands", required=True, dest="command", metavar="COMMAND")
    add = (run := command("run")).add_argument
    add("target", metavar="FILE_OR_ID", help="a DAG's file or its id")
    add("--conf", type=_json_object, metavar="JSON", help="the run's conf")
    add("--var", type=_pair, action="append", default=[], metavar="NAME=VALUE", help="set a variable")
    add("--stub", type=_stub, action="append", default=[], metavar="TASK[=JSON]", help="stub a task")
    add("--date", metavar="ISO", help="the logical date")
    add("--from", dest="start", metavar="ISO", help="switch the DAG on then, and play its schedule")
    add("--to", dest="end", metavar="ISO", help="until then")
    add("--backfill", action="store_true", help="backfill the logical dates from --from to --to instead")
    add("--manual", action="store_true", help="make a manual run, and not a scheduled one")
    add("--report", type=Path, metavar="DIR", help="write index.html, summary.md and runs.json there")
    http = run.add_mutually_exclusive_group()
    http.add_argument("--recording", metavar="NAME", help="replay this recording, and not the default one")
    http.add_argument("--record", metavar="NAME", help="make real HTTP requests, and keep them as this recording")
    http.add_argument("--live", action="store_true", help="use the shell's connections, the network and the real clock")
    add = command("check").add_argument
    add("paths", nargs="*", type=Path, metavar="PATH", help="check only these files or folders")
    add("--update", action="store_true", help="make today's findings the known ones, in dagtest-known.txt")
    watch = command("watch", add_help=False, prefix_chars="\0")  # Every option is pytest's.
    watch.add_argument("pytest_args", nargs=argparse.REMAINDER, help="pytest's arguments")
    add = command("diff").add_argument
    add("a", metavar="A", type=Path, help="the earlier runs.json, or its folder")
    add("b", metavar="B", type=Path, help="the later one")
    add = command("init").add_argument
    add("--dags", metavar="DIR", type=Path, help="the dags folder (default: looked for)")
    runs = "agree that tasks run in the sandbox, to write a run test for each DAG (default: ask, on a terminal)"
    add("--run", action=argparse.BooleanOptionalAction, help=runs)
    command("new").add_argument("name", metavar="NAME", help="the DAG's id")
    if argv[:1] == ["watch"] and {"-h", "--help"} & set(argv):
        watch.print_help()
        parser.exit()
    return parser.parse_args(argv)


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    raise argparse.ArgumentTypeError('it must be a JSON object, such as {"day": 3}')


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _stub(text: str) -> tuple[str, Any]:
    task, _, value = text.partition("=")
    try:
        return task, json.loads(value or "null")
    except ValueError:
        return task, value
