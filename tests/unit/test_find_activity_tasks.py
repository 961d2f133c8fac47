import pytest
import requests
import responses

import find_activity

API = "https://bored-api.appbrewery.com/random"


@responses.activate
def test_get_activity_returns_the_reply():
    responses.get(API, json={"activity": "Bake bread"})

    assert find_activity.get_activity.function() == {"activity": "Bake bread"}
    assert responses.calls[0].request.req_kwargs["timeout"] == 10


@responses.activate
def test_get_activity_checks_the_status():
    responses.get(API, status=429, json={"error": "Too many requests"})

    with pytest.raises(requests.HTTPError, match="429"):
        find_activity.get_activity.function()


def test_an_activity_is_appended(monkeypatch, tmp_path):
    file = tmp_path / "activities.txt"
    file.write_text("Today you will: Bake bread\n")
    monkeypatch.setenv("AIRFLOW_VAR_ACTIVITY_FILE", str(file))

    assert find_activity.write_activity_to_file.function({"activity": "Visit a café"}) == str(file)
    assert file.read_text(encoding="utf-8") == "Today you will: Bake bread\nToday you will: Visit a café\n"


def test_the_file_is_printed(tmp_path, capsys):
    file = tmp_path / "activities.txt"
    file.write_text("one\ntwo\n")

    find_activity.read_activity_from_file.function(str(file))

    assert capsys.readouterr().out == "one\ntwo\n"
