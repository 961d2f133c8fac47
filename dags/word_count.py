"""Prints a text, then counts the words of a file.

Needs the Variable `word_count_file`: a path, either absolute or from the folder that holds the dags folder.
"""

if __name__ == "__main__":
    import dagtest

    dagtest.debug(__file__)

from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow.providers.common.compat.sdk import DAG, chain
from airflow.providers.standard.operators.python import PythonOperator

# A worker's working folder can be anywhere.
ROOT = Path(__file__).resolve().parents[1]


def print_text(text):
    print(text)


def count_words(path):
    with (ROOT / path).open(encoding="utf-8") as file:
        count = sum(len(line.split()) for line in file)
    print(f"{path} has {count} words")
    return count


with DAG(
    "word_count",
    schedule="@daily",
    start_date=datetime(2024, 1, 1, tzinfo=UTC),
    catchup=False,
    tags=["files"],
    default_args={
        "owner": "data-team",
        "depends_on_past": False,
        "email": ["data-team@example.com"],
        "email_on_failure": True,
        "email_on_retry": False,
        "retries": 1,
        "retry_delay": timedelta(minutes=5),
        "execution_timeout": timedelta(minutes=10),
    },
    doc_md=__doc__,
) as dag:
    chain(
        PythonOperator(task_id="print_text", python_callable=print_text, op_kwargs={"text": "Counting words"}),
        PythonOperator(
            task_id="count_words", python_callable=count_words, op_kwargs={"path": "{{ var.value.word_count_file }}"}
        ),
    )
