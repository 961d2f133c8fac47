schedule: 0 0 * * *
catchup: false
max_active_runs: 1
tasks:
  check_quality:
    operator: SQLColumnCheckOperator
    outlets:
    - orders
  stage:
    operator: '@task'
    downstream:
    - upsert
  upsert:
    operator: SQLExecuteQueryOperator
    downstream:
    - check_quality
  wait_for_file:
    operator: S3KeySensor
    timeout: '6:00:00'
    downstream:
    - stage
