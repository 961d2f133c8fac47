import json


def test_posts_a_week_in_celsius_for_each_city(run_dag):
    run = run_dag("weather_dashboard")

    [post] = run["post_to_dashboard"].requests
    highs = json.loads(post.body)["highs"]
    assert [instance.state for instance in run["fetch_forecast"].instances] == ["success"] * 3
    assert {city: week["2024-01-02"] for city, week in highs.items()} == {"Lisbon": 15, "Nairobi": 25, "Oslo": -5}
    assert [len(week) for week in highs.values()] == [7, 7, 7]


def test_nothing_is_posted_if_one_city_is_missing(run_dag):
    run = run_dag("weather_dashboard", recording="one_city_down", check=False)

    assert [instance.state for instance in run["fetch_forecast"].instances] == ["success", "success", "failed"]
    assert run["post_to_dashboard"].state == "upstream_failed"


def test_a_refused_post_fails_the_run(run_dag):
    run = run_dag("weather_dashboard", recording="dashboard_refuses", check=False)

    assert run.state == "failed"
    assert [request.status for request in run["post_to_dashboard"].requests] == [401] * 3
