"""Catches email in place of sending it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dagtest.patching import PatchGroup, mends
from dagtest.results import Email
from dagtest.sandbox.guard import current_guard
from dagtest.services.service import Service

SETTINGS = {"AIRFLOW__EMAIL__EMAIL_BACKEND": f"{__name__}.send"}
_SMTP = PatchGroup()


class EmailService(Service):
    def start(self) -> ExitStack:
        return _SMTP.apply(on_import=True)


def send(to: Any, subject: str | None = None, html_content: str | None = None, *_: Any, **__: Any) -> None:
    """The `email_backend` of a run."""
    addresses = to.replace(";", ",").split(",") if isinstance(to, str) else to
    if guard := current_guard():
        guard.caller().emails.append(Email([each.strip() for each in addresses], subject or "", html_content or ""))


def _catch(target: str, replacement: Callable[..., Any]) -> None:
    @mends(f"airflow.providers.smtp.{target}", _SMTP)
    def call(real: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Airflow 3's alerts and EmailOperator go through the SMTP provider, and not through `email_backend`."""
        return (replacement if current_guard() else real)(*args, **options)


_catch("notifications.smtp:SmtpNotifier.notify", lambda self, context: send(self.to, self.subject, self.html_content))
_catch("hooks.smtp:SmtpHook.get_conn", lambda self: self)
_catch("hooks.smtp:SmtpHook.__exit__", lambda self, *_: None)
_catch("hooks.smtp:SmtpHook.send_email_smtp", lambda self, **options: send(**options))
