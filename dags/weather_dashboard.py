"""Posts a week's forecast for several cities to a dashboard, in Celsius.

Needs a triggerer and two HTTP connections:

- `weather_api`, with the host `https://api.open-meteo.com`
- `dashboard`, for a service that takes JSON at `POST /api/forecasts`
"""

if __name__ == "__main__":
    import dagtest

    dagtest.debug(__file__)

import json
from datetime import UTC, datetime, timedelta

from airflow.providers.common.compat.sdk import DAG, task
from airflow.providers.http.operators.http import HttpOperator

CITIES = {"Lisbon": (38.72, -9.14), "Nairobi": (-1.29, 36.82), "Oslo": (59.91, 10.75)}


def forecast_query(latitude, longitude):
    return {
        "latitude": latitude,
        "longitude": longitude,
        "daily": "temperature_2m_max",
        "temperature_unit": "fahrenheit",
        "forecast_days": 7,
    }


def read_highs(response):
    daily = response.json()["daily"]
    return dict(zip(daily["time"], daily["temperature_2m_max"], strict=True))


def to_celsius(fahrenheit):
    if fahrenheit is None:  # The service has no figure for that day.
        return None
    return round((fahrenheit - 32) * 5 / 9, 1)


@task
def convert_to_celsius(forecasts):
    highs = {
        city: {day: to_celsius(high) for day, high in forecast.items()}
        for city, forecast in zip(CITIES, forecasts, strict=True)
    }
    return json.dumps({"unit": "celsius", "highs": highs}, sort_keys=True)


with DAG(
    "weather_dashboard",
    schedule="0 6 * * *",
    start_date=datetime(2024, 1, 1, tzinfo=UTC),
    catchup=False,
    tags=["weather"],
    default_args={"retries": 2, "retry_delay": timedelta(minutes=5), "execution_timeout": timedelta(minutes=2)},
    doc_md=__doc__,
) as dag:
    fetch_forecast = HttpOperator.partial(
        task_id="fetch_forecast",
        http_conn_id="weather_api",
        method="GET",
        endpoint="v1/forecast",
        response_filter=read_highs,
        extra_options={"timeout": 30},
        deferrable=True,
    ).expand(data=[forecast_query(*position) for position in CITIES.values()])

    HttpOperator(
        task_id="post_to_dashboard",
        http_conn_id="dashboard",
        method="POST",
        endpoint="api/forecasts",
        headers={"Content-Type": "application/json"},
        data=convert_to_celsius(fetch_forecast.output),
        extra_options={"timeout": 30},
    )
