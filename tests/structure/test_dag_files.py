from dagtest.checks import test_dag_file  # noqa: F401
