import pytest

import word_count


def test_the_text_is_printed(capsys):
    word_count.print_text("Hello")

    assert capsys.readouterr().out == "Hello\n"


@pytest.mark.parametrize(("text", "count"), [("", 0), ("one", 1), ("  one\ttwo\r\n\r\nthrée  four\n", 4)])
def test_words_are_split_at_any_white_space(tmp_path, text, count):
    file = tmp_path / "words.txt"
    file.write_text(text, encoding="utf-8")

    assert word_count.count_words(str(file)) == count


def test_a_relative_path_does_not_depend_on_the_working_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    assert word_count.count_words("fixtures/words.txt") == 11
