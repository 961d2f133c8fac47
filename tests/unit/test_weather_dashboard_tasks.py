import json

import pytest

import weather_dashboard


@pytest.mark.parametrize(("fahrenheit", "celsius"), [(32, 0), (212, 100), (-40, -40), (0, -17.8), (None, None)])
def test_fahrenheit_becomes_celsius(fahrenheit, celsius):
    assert weather_dashboard.to_celsius(fahrenheit) == celsius


def test_each_high_is_paired_with_its_day(mocker):
    response = mocker.Mock()
    response.json.return_value = {"daily": {"time": ["2024-01-02", "2024-01-03"], "temperature_2m_max": [50, None]}}

    assert weather_dashboard.read_highs(response) == {"2024-01-02": 50, "2024-01-03": None}


def test_each_forecast_is_paired_with_its_city():
    body = weather_dashboard.convert_to_celsius.function([{"2024-01-02": high} for high in (50, 68, 32)])

    assert json.loads(body) == {
        "unit": "celsius",
        "highs": {"Lisbon": {"2024-01-02": 10}, "Nairobi": {"2024-01-02": 20}, "Oslo": {"2024-01-02": 0}},
    }


def test_a_missing_forecast_is_not_given_to_the_wrong_city():
    with pytest.raises(ValueError, match="shorter"):
        weather_dashboard.convert_to_celsius.function([{"2024-01-02": 50}])
