from datetime import UTC, datetime

import pytest
from freezegun import freeze_time

import connection_details

DETAILS = {"host": "partner.example.com", "port": 2222, "login": "reports"}


def test_the_password_is_neither_returned_nor_logged(mocker):
    log = mocker.patch("connection_details.log")

    assert connection_details.get_connection_details.function("partner_system") == DETAILS
    assert "partner.example.com" in str(log.mock_calls)
    assert "placeholder-partner-password" not in str(log.mock_calls)


@pytest.mark.parametrize(
    ("text", "name"), [("{{ login }}@{{ port }}.csv", "reports@2222.csv"), ("latest.csv", "latest.csv")]
)
def test_templates_render_with_or_without_placeholders(text, name):
    assert connection_details.render(text, DETAILS) == name


def test_an_unknown_placeholder_is_an_error():
    with pytest.raises(ValueError, match=r"uses \['password'\]"):
        connection_details.render("{{ password }}.csv", DETAILS)


def test_the_day_is_the_logical_date():
    logical_date = datetime(2024, 2, 29, tzinfo=UTC)

    assert connection_details.render_file_name.function(DETAILS, logical_date) == "reports_2024-02-29.csv"


@freeze_time("2025-07-31 23:59:00")
def test_with_no_logical_date_the_day_is_today():
    assert connection_details.render_file_name.function(DETAILS) == "reports_2025-07-31.csv"
