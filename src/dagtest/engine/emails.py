"""Catches email in place of sending it."""

from collections.abc import Callable
from typing import Any

from wrapt import wrap_function_wrapper

from dagtest.engine.binding import after_import
from dagtest.results import Email

catcher: Callable[[Email], None] | None = None
"""Set while a run lasts."""


def send(to: Any, subject: str | None = None, html_content: str | None = None, *_: Any, **__: Any) -> None:
    """The `email_backend` of a run."""
    addresses = to.replace(";", ",").split(",") if isinstance(to, str) else to
    if catcher:
        catcher(Email([address.strip() for address in addresses], subject or "", html_content or ""))


def _in_a_run(replacement: Callable[..., Any]) -> Callable[..., Any]:
    return lambda real, self, args, kwargs: replacement(self, *args, **kwargs) if catcher else real(*args, **kwargs)


# Airflow 3's alerts and EmailOperator go through the SMTP provider, and not through `email_backend`.
@after_import("airflow.providers.smtp.notifications.smtp")
def _catch_notifier(module: Any) -> None:
    notify = _in_a_run(lambda self, context: send(self.to, self.subject, self.html_content))
    wrap_function_wrapper(module.SmtpNotifier, "notify", notify)


@after_import("airflow.providers.smtp.hooks.smtp")
def _catch_hook(module: Any) -> None:
    wrap_function_wrapper(module.SmtpHook, "get_conn", _in_a_run(lambda self: self))
    wrap_function_wrapper(module.SmtpHook, "__exit__", _in_a_run(lambda self, *_: None))
    wrap_function_wrapper(module.SmtpHook, "send_email_smtp", _in_a_run(lambda self, **options: send(**options)))
