- id: dagtest-check
  name: dagtest check
  description: Finds faults in the changed DAG files. It runs in your own environment, which has Airflow and dagtest.
  entry: dagtest check
  language: system
  types: [python]
  exclude: ^tests/(.*/)?(test_\w*|conftest)\.py$
  require_serial: true
