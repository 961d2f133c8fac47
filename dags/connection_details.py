"""Looks up where an outside system lives, and names the file to send it.

Needs the connection `partner_system` and the Variable `export_file_template`: a file name, in which Jinja can use
`host`, `port`, `login` and `day`.
"""

if __name__ == "__main__":
    import dagtest

    dagtest.debug(__file__)

import logging
from datetime import UTC, datetime, timedelta

from airflow.providers.common.compat.sdk import DAG, BaseHook, Variable, task
from airflow.utils.helpers import parse_template_string
from jinja2 import meta

log = logging.getLogger(__name__)


def render(text, context):
    plain, template = parse_template_string(text)
    if template is None:  # The text has no placeholders.
        return plain
    # Jinja would leave a gap for a name that it does not know.
    if unknown := meta.find_undeclared_variables(template.environment.parse(text)) - context.keys():
        raise ValueError(f"The template uses {sorted(unknown)}, but there are only {sorted(context)}")
    return template.render(context)


@task
def get_connection_details(conn_id):
    connection = BaseHook.get_connection(conn_id)
    # The password stays out: a task's result is stored in the database and shown in the UI.
    details = {"host": connection.host, "port": connection.port, "login": connection.login}
    log.info("%s is at %s:%s, login %s", conn_id, connection.host, connection.port, connection.login)
    return details


@task
def render_file_name(details, logical_date=None):
    day = (logical_date or datetime.now(UTC)).date()  # On Airflow 3 a manual run may have no logical date.
    name = render(Variable.get("export_file_template"), {**details, "day": day})
    log.info("The file is named %s", name)
    return name


with DAG(
    "connection_details",
    schedule=None,
    start_date=datetime(2024, 1, 1, tzinfo=UTC),
    catchup=False,
    tags=["Connections"],
    default_args={"execution_timeout": timedelta(minutes=1)},
    doc_md=__doc__,
) as dag:
    render_file_name(get_connection_details("partner_system"))
