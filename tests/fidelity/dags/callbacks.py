"""Airflow DAGs whose callbacks tell what they were given."""

from support import act, boom, case, give, note, write_note


def tell_about_task(event):
    def callback(context):
        ti, error = context["ti"], context.get("exception")
        state = getattr(ti.state, "value", ti.state)
        who = f"{ti.task_id}[{ti.map_index}] try {ti.try_number} {state}"
        write_note(ti.dag_id, f"{event}: {who} {error!r} {context['ds']} {context['params']['size']}")

    return callback


def tell_about_run(context):
    held = [key for key in ("dag_run", "ds", "exception", "params", "run_id", "task", "ti") if key in context]
    write_note(context["dag"].dag_id, f"{context['reason']}: holds {' '.join(held)}")


TELL = {f"on_{event}_callback": tell_about_task(event) for event in ("execute", "success", "failure", "retry")}

with case("task_callback_context", params={"size": 3}):
    act.override(retries=1, **TELL)("flaky")
    boom.override(**TELL)()

with case("mapped_task_callbacks", params={"size": 3}):
    act.override(**TELL).expand(how=["ok", "fail"])

with case("dag_success_callback_context", on_success_callback=tell_about_run):
    give()

with case("dag_failure_callback_context", on_failure_callback=tell_about_run):
    boom()

with case(
    "lists_of_callbacks",
    on_failure_callback=[note("dag first"), note("dag second")],
    default_args={"on_failure_callback": [note("task first"), note("task second")]},
):
    boom() >> give()
