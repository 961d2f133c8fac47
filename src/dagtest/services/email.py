"""Catches email in place of sending it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dagtest.patching import Patch, PatchGroup, mends
from dagtest.results import Email
from dagtest.sandbox.guard import current_guard, note_effect
from dagtest.services.service import Service

SETTINGS = {"AIRFLOW__EMAIL__EMAIL_BACKEND": f"{__name__}.send"}
_SMTP = PatchGroup()


class EmailService(Service):
    def start(self) -> None:
        _SMTP.apply(on_import=True)


def send(to: Any, subject: str | None = None, html_content: str | None = None, **options: Any) -> None:
    """The `email_backend` of a run."""
    files = [str(each) for each in options.get("files") or []]
    for name in files:
        Path(name).open("rb").close()  # The real one fails here on a file that is not there.
    to, cc, bcc = (_addresses(each) for each in (to, options.get("cc"), options.get("bcc")))
    if (guard := current_guard()) and not options.get("dryrun"):
        guard.caller().emails.append(Email(to, subject or "", html_content or "", cc, bcc, files))
        note_effect("email", "send", ", ".join([*to, *cc, *bcc]), subject=subject or "", text=html_content or "")


def _addresses(given: Any) -> list[str]:
    return [
        each.strip() for each in (given.replace(";", ",").split(",") if isinstance(given, str) else given or []) if each
    ]


def _notify(notifier: Any, context: Any) -> None:
    send(notifier.to, notifier.subject, notifier.html_content, files=notifier.files, cc=notifier.cc, bcc=notifier.bcc)


def _catch(target: str, replacement: Callable[..., Any]) -> None:
    @mends(f"airflow.providers.smtp.{target}", _SMTP)
    def call(real: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Airflow 3's alerts and EmailOperator go through the SMTP provider, and not through `email_backend`."""
        return (replacement if current_guard() else real)(*args, **options)


_catch("notifications.smtp:SmtpNotifier.notify", _notify)
_catch("hooks.smtp:SmtpHook.get_conn", lambda self: self)
_catch("hooks.smtp:SmtpHook.__exit__", lambda self, *_: None)
_catch("hooks.smtp:SmtpHook.send_email_smtp", lambda self, **options: send(**options))
_SMTP.append(
    Patch(
        "airflow.providers.smtp.hooks.smtp:SmtpHook.conn",
        "The hook has not connected, and may still want the sender or a template from its connection.",
        lambda _: property(lambda hook: hook.smtp_connection or hook.get_connection(hook.smtp_conn_id)),
    )
)
