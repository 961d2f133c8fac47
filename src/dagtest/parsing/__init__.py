"""DAG files and the project's modules: finding them, running them, and knowing when to run them again."""
