"""The `dagtest` command."""

import importlib
import sys
from collections.abc import Callable, Sequence

from dagtest.cli import arguments
from dagtest.errors import DagtestError


def main(argv: Sequence[str] | None = None) -> int:
    args = vars(arguments.parse(list(sys.argv[1:] if argv is None else argv)))
    return exit_code(lambda: importlib.import_module(f"{__name__}.{args.pop('command')}").main(**args))


def exit_code(command: Callable[[], int]) -> int:
    try:
        return command()
    except DagtestError as error:
        print(f"dagtest: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
