from datetime import timedelta

import responses


def test_finds_the_station_once_a_commit_asks(run_dag):
    run = run_dag("find_the_iss")

    assert run.order == ["github_sensor", "get_iss_coordinates", "log_iss_location"]
    assert run["get_iss_coordinates"].output.keys() == {"latitude", "longitude"}
    assert run["log_iss_location"].output["countryName"] in run["log_iss_location"].log


def test_over_the_open_sea(run_dag):
    run = run_dag("find_the_iss", recording="open_sea")

    assert "over Pacific Ocean, in the open sea" in run["log_iss_location"].log


def test_an_empty_repository_is_waited_for(run_dag):
    run = run_dag("find_the_iss", recording="empty_repository")

    assert [request.status for request in run["github_sensor"].requests] == [200, 409, 200, 200]
    assert run["github_sensor"].tries == 1
    assert run.elapsed >= timedelta(seconds=5)


def test_gives_up_after_an_hour(run_dag):
    run = run_dag("find_the_iss", recording="no_commit", check=False)

    assert run.states == {
        "github_sensor": "failed",
        "get_iss_coordinates": "upstream_failed",
        "log_iss_location": "upstream_failed",
    }
    assert timedelta(hours=1) <= run.elapsed < timedelta(minutes=65)


def test_a_503_is_retried(run_dag):
    run = run_dag("find_the_iss", recording="busy")

    assert run["get_iss_coordinates"].tries == 2
    assert "over Felipe Carrillo Puerto, in Mexico" in run["log_iss_location"].log


def test_a_lasting_503_fails_after_three_retries(run_dag):
    run = run_dag("find_the_iss", recording="down", check=False)

    assert (run["get_iss_coordinates"].state, run["get_iss_coordinates"].tries) == ("failed", 4)
    assert "503" in str(run["get_iss_coordinates"].error)


def test_a_variable_picks_the_repository(run_dag, mocker):
    mocker.patch("find_the_iss.lookup", return_value={})

    run = run_dag(
        "find_the_iss", recording="open_sea", variables={"my_github_repo": "my/repo"}, stubs={"github_sensor": True}
    )

    assert run["github_sensor"].rendered["method_params"] == {"full_name_or_id": "my/repo"}


@responses.activate
def test_a_variable_picks_the_endpoint(run_task):
    responses.get("http://api.open-notify.org/v2.json", json={"iss_position": {"latitude": "1", "longitude": "2"}})

    task = run_task("find_the_iss", "get_iss_coordinates", variables={"open_notify_api_endpoint": "v2.json"})

    assert task.output == {"latitude": 1, "longitude": 2}
