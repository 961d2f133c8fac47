schedule: 0 0 * * *
catchup: false
tasks:
  get_activity:
    operator: '@task'
    retries: 1
    execution_timeout: 0:01:00
    retry_delay: 0:15:00
    downstream:
    - write_activity_to_file
  read_activity_from_file:
    operator: '@task'
    retries: 1
    execution_timeout: 0:01:00
    retry_delay: 0:15:00
  write_activity_to_file:
    operator: '@task'
    retries: 1
    execution_timeout: 0:01:00
    retry_delay: 0:15:00
    downstream:
    - read_activity_from_file
