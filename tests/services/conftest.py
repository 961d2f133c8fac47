"""The stand-ins' tests need their extras and providers: `nox -s services`. They use the harness's `repo`."""

import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
sys.path += [str(TESTS), str(TESTS / "harness")]

from harness.conftest import repo  # noqa: E402, F401
