from datetime import timedelta
from importlib.metadata import version


def test_prints_then_counts(run_dag):
    run = run_dag("word_count")

    assert run.order == ["print_text", "count_words"]
    assert "Counting words" in run["print_text"].log
    assert run["count_words"].output == 11


def test_a_passing_fault_is_retried_quietly(run_dag):
    run = run_dag("word_count", fail={"count_words": [OSError("The disk is not mounted yet")]})

    assert (run["count_words"].tries, run["count_words"].output) == (2, 11)
    assert run.elapsed >= timedelta(minutes=5)
    assert run["count_words"].emails == []


def test_the_team_is_told_of_a_missing_file(run_dag):
    run = run_dag("word_count", variables={"word_count_file": "missing.txt"}, check=False)

    assert isinstance(run["count_words"].error, FileNotFoundError)
    # A real Airflow 3.0 sends no failure email: its own template for it does not render.
    sent_to = [] if version("apache-airflow").startswith("3.0.") else [["data-team@example.com"]]
    assert [email.to for email in run["count_words"].emails] == sent_to
