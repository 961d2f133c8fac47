from dagtest.checks import test_dag_structure  # noqa: F401
