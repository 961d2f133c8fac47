"""The examples' tests turn red on typical mistakes, with a message that names the mistake."""

import re

from commands import copy_examples, run

# Each is in a file of its own, so one pytest process shows them all: the edit, a test that sees it, and the message.
FAULTS = {
    "harry_potter": ('return "aparecium"', 'return "aparecio"', "test_the_message_has_a_default", "aparecio"),
    "find_the_iss": (
        "github_sensor >> get_iss_coordinates",
        "",
        "test_dependencies[find_the_iss]",
        "'github_sensor': ['get_iss_coordinates']",
    ),
    "find_activity": (".com/random", ".com/randon", "test_each_run_adds_a_line", "appbrewery.com/randon"),
    "weather_dashboard": (
        "providers.http.operators",
        "providers.absent.operators",
        "test_dependencies[weather_dashboard]",
        "No module named 'airflow.providers.absent'",
    ),
}


def test_each_planted_fault_is_named(tmp_path):
    copy_examples(tmp_path, "tests/structure", "tests/runs")
    for name, (right, wrong, _, _) in FAULTS.items():
        file = tmp_path / "dags" / f"{name}.py"
        assert right in file.read_text()
        file.write_text(file.read_text().replace(right, wrong))
    chosen = " or ".join([*(test for _, _, test, _ in FAULTS.values()), "test_prints_then_counts"])

    code, output = run(tmp_path, "pytest", "-q", "--tb=short", "-k", chosen)

    _, *parts = re.split(r"^_+ (test_\S+) _+$", output, flags=re.MULTILINE)
    failures = dict(zip(parts[::2], parts[1::2], strict=True))
    assert code == 1
    assert "4 failed, 1 passed" in output
    for _, _, test, message in FAULTS.values():
        assert message in failures[test]
