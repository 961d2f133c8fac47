def test_names_the_file_after_the_login_and_the_day(run_dag):
    run = run_dag("connection_details", logical_date="2024-03-01")

    assert run["get_connection_details"].output == {"host": "partner.example.com", "port": 2222, "login": "reports"}
    assert run["render_file_name"].output == "reports_2024-03-01.csv"


def test_another_connection_and_a_template_with_no_placeholders(run_dag):
    run = run_dag(
        "connection_details",
        connections={"partner_system": "sftp://uploads:placeholder@files.example.org:22"},
        variables={"export_file_template": "latest.csv"},
    )

    assert "files.example.org:22, login uploads" in run["get_connection_details"].log
    assert run["render_file_name"].output == "latest.csv"


def test_a_mistyped_placeholder_fails_the_run(run_dag):
    run = run_dag("connection_details", variables={"export_file_template": "{{ dya }}.csv"}, check=False)

    assert run.states == {"get_connection_details": "success", "render_file_name": "failed"}
    assert "dya" in str(run["render_file_name"].error)
