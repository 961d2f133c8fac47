schedule: 0 6 * * *
catchup: false
tasks:
  convert_to_celsius:
    operator: '@task'
    retries: 2
    execution_timeout: 0:02:00
    retry_delay: 0:05:00
    downstream:
    - post_to_dashboard
  fetch_forecast:
    operator: HttpOperator
    mapped: true
    retries: 2
    execution_timeout: 0:02:00
    retry_delay: 0:05:00
    downstream:
    - convert_to_celsius
  post_to_dashboard:
    operator: HttpOperator
    retries: 2
    execution_timeout: 0:02:00
    retry_delay: 0:05:00
