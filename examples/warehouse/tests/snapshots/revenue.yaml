schedule: assets orders
catchup: false
tasks:
  merge:
    operator: SQLExecuteQueryOperator
    downstream:
    - publish
  publish:
    operator: KubernetesPodOperator
  stage:
    operator: '@task'
    downstream:
    - merge
