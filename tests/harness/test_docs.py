"""The docs' examples work. A block under a line with only a `path` is that file; a console block is run."""

import re
import shlex

import pytest
from commands import REPOSITORY, copy_examples, run, write_files

BLOCK = re.compile(r"^(?:`(?P<path>[^`\s]+)`\n)?```(?P<language>\w*)\n(?P<text>.*?)^```$", re.MULTILINE | re.DOTALL)
TUTORIAL = REPOSITORY / "docs" / "tutorial.md"
OWN_PROJECT = REPOSITORY / "docs" / "fixtures.md"


def blocks(page):
    return list(BLOCK.finditer(page.read_text(encoding="utf-8")))


def example_files(page):
    """The page's named files, and each other Python block that holds a test."""
    return {
        block["path"] or f"tests/test_{page.stem.lower()}_{number}.py": block["text"]
        for number, block in enumerate(blocks(page))
        if block["path"] or (block["language"] == "python" and re.search("^def test_", block["text"], re.MULTILINE))
    }


def assert_all_pass(folder, files):
    write_files(folder, files)
    tests = sum(len(re.findall("^def test_", text, re.MULTILINE)) for text in files.values())

    code, output = run(folder, "pytest", "-q", "tests")

    assert code == 0, output
    assert int(re.search(r"(\d+) passed", output)[1]) >= tests > 0


def test_the_examples_pass_beside_the_example_dags(tmp_path):
    copy_examples(tmp_path)
    pages = {REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")} - {TUTORIAL, OWN_PROJECT}

    assert_all_pass(tmp_path, {name: text for page in sorted(pages) for name, text in example_files(page).items()})


@pytest.mark.any_airflow
def test_the_fixture_examples_pass(tmp_path):
    (tmp_path / "dags").mkdir()

    assert_all_pass(tmp_path, example_files(OWN_PROJECT))


@pytest.mark.any_airflow
def test_the_tutorial_works_word_for_word(tmp_path):
    steps = 0
    for block in blocks(TUTORIAL):
        if block["path"]:
            write_files(tmp_path, {block["path"]: block["text"]})
        for step in block["text"].split("$ ")[1:] if block["language"] == "console" else []:
            command, *shown = step.splitlines()

            code, output = run(tmp_path, *shlex.split(command))

            assert [line for line in shown if line not in output] == [], f"{command}\n{output}"
            assert code == (1 if shown[-1].endswith("failed") else 0), f"{command}\n{output}"
            steps += 1
    assert steps > 5
