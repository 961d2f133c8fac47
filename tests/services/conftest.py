"""The stand-ins' tests need their extras and providers: `nox -s services`. They share the harness's helpers."""

from harness.conftest import repo

__all__ = ["repo"]
