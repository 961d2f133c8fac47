"""dagtest is a pytest plugin, so the DAGs' tests need no set-up. Only dagtest's own tests use pytester."""

pytest_plugins = ["pytester"]
