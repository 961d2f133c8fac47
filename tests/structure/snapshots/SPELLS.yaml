schedule: 0 0 * * *
catchup: false
tasks:
  access_denied:
    operator: EmptyOperator
    execution_timeout: 0:01:00
  aparecium:
    operator: '@task'
    execution_timeout: 0:01:00
  cast_spell:
    operator: '@task.branch'
    execution_timeout: 0:01:00
    downstream:
    - access_denied
    - aparecium
