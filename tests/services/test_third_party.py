"""Another package adds a stand-in through the entry point that ours use."""


def test_a_package_adds_a_service(repo):
    repo.write("pager-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: pager\nVersion: 1\n")
    repo.write("pager-1.dist-info/entry_points.txt", "[dagtest.services]\npager = pager:Pager\n")
    repo.write(
        "pager.py",
        """
        from dagtest.fixtures.exchange import Reply
        from dagtest.sandbox.guard import note_effect
        from dagtest.services.service import Service

        class Pager(Service):
            def start(self):
                self.pages = []

            def open(self, connection):
                return self.pages

            def answer(self, request):
                if any(request.url == f"https://{each.host}/" for each in self.connections):
                    self.pages.append(request.body)
                    note_effect("pager", "send", "on-call")
                    return Reply(202)

            def reset(self):
                self.pages.clear()
        """,
    )
    repo.write("fixtures/connections.yaml", "on_call: {conn_type: pager, host: pager.example}")
    repo.dag(
        "alert",
        """
        import requests

        with DAG("alert", schedule=None):
            task(task_id="page")(lambda: requests.post("https://pager.example/", data="wake up").status_code)()
        """,
    )
    repo.write(
        "test_alert.py",
        """
        import pytest

        @pytest.mark.parametrize("again", range(2))
        def test_it(run_dag, services, again):
            run = run_dag("alert")
            assert (run["page"].output, [*map(str, run.effects)]) == (202, ["pager send on-call"])
            assert services["on_call"] == [b"wake up"]
        """,
    )

    done = repo.pytest()

    assert "2 passed" in done.stdout, done.stdout
