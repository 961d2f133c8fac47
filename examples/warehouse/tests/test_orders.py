from datetime import date, timedelta
from decimal import Decimal

LATE_FILE = "acme-lake/orders/2025-03-02.csv"


def totals(services):
    return {row["id"]: row["total"] for row in services["warehouse"].rows("select id, total from orders")}


def alerts(run):
    return [(each.target, each.detail["text"]) for each in run.effects if each.service == "slack"]


def test_new_orders_are_added_and_known_ones_corrected(run_dag, services):
    run = run_dag("orders", logical_date="2025-03-01", follow=False)

    assert totals(services) == {1: Decimal("12.50"), 2: 20, 3: Decimal("5.25")}
    assert alerts(run) == []


def test_a_file_is_loaded_with_one_upsert(run_dag, services):
    services["lake"].write("acme-lake/orders/2025-03-02.csv", "id,day,total\n4,2025-03-02,1.00\n")

    run = run_dag("orders", logical_date="2025-03-02", follow=False)

    assert services["warehouse"].rows("select total from orders where id = 4") == [{"total": 1}]
    assert [str(each) for each in run["upsert"].effects] == ["postgres write orders, staged_orders"]


def test_a_second_load_adds_nothing(run_dag, services):
    for _ in range(2):
        run_dag("orders", logical_date="2025-03-01", follow=False)

    assert totals(services) == {1: Decimal("12.50"), 2: 20, 3: Decimal("5.25")}


def test_a_late_file_is_waited_for(run_dag, services):
    def arrive():
        services["lake"].write(LATE_FILE, "id,day,total\n4,2025-03-02,1.00\n")

    run = run_dag(
        "orders",
        logical_date="2025-03-02",
        now="2025-03-03T23:00Z",
        at={timedelta(hours=2): arrive},
        follow=False,
    )

    assert run.elapsed >= timedelta(hours=2)
    assert services["warehouse"].rows("select loaded_at::date from orders where id = 4") == [
        {"loaded_at": date(2025, 3, 4)}
    ]


def test_a_file_that_never_comes_is_reported(run_dag):
    run = run_dag("orders", logical_date="2025-03-02", check=False)

    assert alerts(run) == [("#data-alerts", "orders: wait_for_file failed for 2025-03-02")]


def test_a_negative_total_is_reported_and_goes_no_further(run_dag, services):
    services["lake"].write(LATE_FILE, "id,day,total\n4,2025-03-02,-1.00\n")

    run = run_dag("orders", logical_date="2025-03-02", check=False)

    assert alerts(run) == [("#data-alerts", "orders: check_quality failed for 2025-03-02")]
    assert services["analytics"].rows("select total from revenue") == [{"TOTAL": 10}]
