"""The only code that imports Airflow. `protocol` says what the rest may ask of it, and `v2` and `v3` answer."""
