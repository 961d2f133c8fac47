schedule: None
catchup: false
tasks:
  get_connection_details:
    operator: '@task'
    execution_timeout: 0:01:00
    downstream:
    - render_file_name
  render_file_name:
    operator: '@task'
    execution_timeout: 0:01:00
