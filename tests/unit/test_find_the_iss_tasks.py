import pytest
import responses
from github import GithubException
from responses.matchers import query_param_matcher

import find_the_iss

GEOCODER = "https://api.bigdatacloud.net/data/reverse-geocode"


@pytest.mark.parametrize(("newer_commits", "found"), [(0, True), (9, True), (10, False)])
def test_only_the_last_ten_commits_count(mocker, newer_commits, found):
    messages = ["Fix a typo"] * newer_commits + ["Tell me: Where is the ISS right now?"]
    repository = mocker.Mock()
    repository.get_commits.return_value = [mocker.Mock(commit=mocker.Mock(message=text)) for text in messages]

    assert find_the_iss.has_the_question(repository) is found


def test_an_empty_repository_has_no_question(mocker):
    repository = mocker.Mock()
    repository.get_commits.side_effect = GithubException(409, {"message": "Git Repository is empty."})

    assert find_the_iss.has_the_question(repository) is False


def test_other_github_errors_are_not_hidden(mocker):
    repository = mocker.Mock()
    repository.get_commits.side_effect = GithubException(401, {"message": "Bad credentials"})

    with pytest.raises(GithubException, match="Bad credentials"):
        find_the_iss.has_the_question(repository)


def test_the_position_becomes_numbers(mocker):
    response = mocker.Mock()
    response.json.return_value = {"iss_position": {"latitude": "19.6000", "longitude": "-87.7000"}}

    assert find_the_iss.read_position(response) == {"latitude": 19.6, "longitude": -87.7}


@responses.activate
def test_the_lookup_sends_the_key_from_the_connection():
    query = {"latitude": "19.6", "longitude": "-87.7", "key": "placeholder-geocoding-key"}
    responses.get(GEOCODER, json={"countryName": "Mexico"}, match=[query_param_matcher(query)])

    assert find_the_iss.lookup(19.6, -87.7) == {"countryName": "Mexico"}
    assert responses.calls[0].request.req_kwargs["timeout"] == 30


@responses.activate
def test_a_refused_lookup_is_an_error():
    responses.get(GEOCODER, status=402, json={"status": 402, "description": "Quota exceeded"})

    with pytest.raises(Exception, match="402"):
        find_the_iss.lookup(19.6, -87.7)


@pytest.mark.parametrize(
    ("reply", "logged"),
    [
        ({"locality": "Tulum", "countryName": "Mexico"}, ("Tulum", "Mexico")),
        ({"locality": "Pacific Ocean", "countryName": ""}, ("Pacific Ocean", "the open sea")),
        ({}, ("an unnamed place", "the open sea")),
    ],
)
def test_place_and_country_are_logged(mocker, reply, logged):
    lookup = mocker.patch("find_the_iss.lookup", return_value=reply)
    log = mocker.patch("find_the_iss.log")

    assert find_the_iss.log_iss_location.function({"latitude": 1.5, "longitude": 2.5}) == reply
    lookup.assert_called_once_with(1.5, 2.5)
    assert log.info.call_args.args[1:] == logged
