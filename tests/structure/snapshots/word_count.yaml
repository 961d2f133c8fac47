schedule: 0 0 * * *
catchup: false
tasks:
  count_words:
    operator: PythonOperator
    retries: 1
    execution_timeout: 0:10:00
    retry_delay: 0:05:00
  print_text:
    operator: PythonOperator
    retries: 1
    execution_timeout: 0:10:00
    retry_delay: 0:05:00
    downstream:
    - count_words
