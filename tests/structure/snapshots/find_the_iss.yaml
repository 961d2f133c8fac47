schedule: 0 0 * * *
catchup: false
tasks:
  get_iss_coordinates:
    operator: HttpOperator
    retries: 3
    execution_timeout: 0:02:00
    retry_delay: 0:01:00
    downstream:
    - log_iss_location
  github_sensor:
    operator: TemplatedGithubSensor
    retries: 3
    execution_timeout: '1:05:00'
    retry_delay: 0:01:00
    timeout: '1:00:00'
    downstream:
    - get_iss_coordinates
  log_iss_location:
    operator: '@task'
    retries: 3
    execution_timeout: 0:02:00
    retry_delay: 0:01:00
