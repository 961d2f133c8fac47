from datetime import date
from decimal import Decimal


def test_a_load_of_orders_updates_the_revenue(run_dag, services):
    run_dag("orders", logical_date="2025-03-01", stubs={"revenue:publish": None})

    assert services["analytics"].rows("select * from revenue order by day") == [
        {"DAY": date(2025, 2, 28), "TOTAL": Decimal("12.50")},
        {"DAY": date(2025, 3, 1), "TOTAL": Decimal("25.25")},
    ]


def test_the_pod_is_told_what_to_publish(run_dag):
    [pod] = run_dag("revenue", stubs={"publish": None})["publish"].effects

    assert pod.target == "acme/reports:1.4"
    assert pod.detail["command"] == ["publish", "--table", "analytics.finance.revenue"]
