"""Renders a DAG's templates for each kind of run, with stand-ins for whatever only a real run can know."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from types import CodeType
from typing import Any

import jinja2

from dagtest.adapter import templates
from dagtest.adapter.protocol import AirflowAdapter
from dagtest.adapter.structure import is_mapped_operator
from dagtest.checks.findings import Reference
from dagtest.errors import did_you_mean

_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
# Only code from here is called. A macro or filter of the user's may reach for anything, so its result is unknown.
_HARMLESS = re.compile(r"(builtins|datetime|pendulum|dateutil|json|jinja2|airflow(?!.*\.macros\.))\b")
_BY_CHANCE = re.compile("'?(dict|list|None)|No (first|last) item")
_WRITES = re.compile(r"""write|dump|save|download|copy|local_|output|\.to_|["'][wax]b?["']|>|\b(cp|mv|tee|-o) """)
_MUTATORS = ("append", "extend", "insert", "update", "setdefault")
_RUN_FACTS = ("run_type", "logical_date", "execution_date", "data_interval_start", "data_interval_end")
# Named so for Jinja's message: 'params object' has no attribute 'x'.
_Params = type("params", (dict,), {"__module__": "builtins"})
_compiled: dict[str, CodeType] = {}


class _Unknown:
    """A value that goes along with anything. Text made from it holds `_MARK`, and so is unknown too."""

    def __init__(self, truth: bool, path: tuple[str, ...] = ()) -> None:
        self._truth, self._path = truth, path

    def _itself(self, *_: Any) -> Any:
        return _Unknown(self._truth)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __floordiv__ = __mod__ = _itself
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = __getitem__ = __neg__ = _itself
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return self._truth

    def __iter__(self) -> Iterator[Any]:
        return iter([self._itself()])

    def __repr__(self) -> str:
        return _MARK


@dataclass(repr=False)
class _Outline:
    """Has the attributes of a real object. Their values are unknown, but for the `facts`."""

    name: str
    real: Any
    facts: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return _MARK


class TemplateCheck:
    """Tries the templates of one DAG, and gathers the tasks, variables and connections that they ask for."""

    def __init__(self, dag: Any, airflow: AirflowAdapter) -> None:
        self.references: list[Reference] = []
        self.variables: set[str] = set()
        self.connections: set[str] = set()
        self._dag, self._airflow, self._guess = dag, airflow, True
        self._added: list[str] = []  # The names that the template in hand has besides a task's.

    def faults(self, task: Any) -> Iterator[tuple[str, str, str]]:
        """For each template of a task, or of the DAG, that cannot render: its faulty line, the cause, and any fix."""
        self._task = task
        own = [] if task is self._dag else templates.templates(task)
        texts = [*((field, text, task, list[str]()) for field, text in own), *templates.notifiers(task)]
        openers = ("{{", "{%", "{#", *map(str, (self._dag.jinja_environment_kwargs or {}).values()))
        for field, text, owner, self._added in texts:
            is_file = text.endswith(tuple(owner.template_ext))
            if (is_file or any(opener in text for opener in openers)) and (fault := self._fault(text, is_file)):
                lines = (line for part in (fault[0], "{") for line in text.splitlines() if part and part in line)
                yield next(lines, text).strip(), f"cannot render {field}{fault[1]}", fault[2]

    def _fault(self, text: str, is_file: bool) -> tuple[str, str, str] | None:
        try:
            template = self._env.get_template(text) if is_file else self._compile(text)
        except (jinja2.TemplateNotFound, OSError):
            if _is_written_upstream(self._task, text):
                return None
            fix = "If it is a command, end it with a space. Put a file beside the DAG, or in template_searchpath."
            return "", f": its ending makes Airflow take {text[-200:]!r} for a template file, and there is none.", fix
        except jinja2.TemplateSyntaxError as error:
            return "".join(text.splitlines()[error.lineno - 1 :][:1]), f": {error.message}", ""
        for kind in templates.run_kinds(self._dag):
            # Unknown values count as true once and as false once, to go down both sides of an `if`.
            errors = [self._render(template, kind, truth) for truth in (True, False)]
            for message in filter(None, errors):
                name = "".join(re.findall(r"'([^']*)'(?: is undefined)?$", message))
                # Those guesses can pick a way that no run takes: into `(conf or {}).x`, or past each `set`.
                by_chance = _BY_CHANCE.match(message) or (name and f"set {name}" in text)
                if all(errors) or not by_chance:
                    fix = self._fix(name, message, self._context(kind))
                    return name, f" in {kind} runs: {message.rstrip('.')}.", fix
        return None

    def _render(self, template: Any, kind: str, truth: bool) -> str:
        self._guess = truth
        context = self._context(kind)
        try:
            template.render(context)
        except Exception as error:
            # Any other is from a stand-in that was put to a use that it cannot serve.
            is_real = isinstance(error, jinja2.TemplateError) and not isinstance(error, jinja2.TemplatesNotFound)
            return str(error) if is_real and _MARK not in str(error) else ""
        return ""

    def _fix(self, name: str, message: str, context: dict[str, Any]) -> str:
        if message.startswith("'params object'"):
            return f"Declare it in params, or correct the name. {did_you_mean(name, context['params'])}"
        if "is undefined" in message and name in _shared_context(self._airflow, "manual", True):
            return "Such a run has no logical date. Use dag_run.run_after, as in {{ dag_run.run_after | ds }}."
        if re.search("execution_date|(next|prev|yesterday|tomorrow)_ds|^conf$|dataset_events", name):
            return (
                "Airflow 3 removed it. Use logical_date, data_interval_end, macros.ds_add or triggering_asset_events."
            )
        near = did_you_mean(name, [*context, *self._env.globals]) if "is undefined" in message else ""
        return near if near.startswith("Did") else ""

    def _context(self, kind: str) -> dict[str, Any]:
        unknown = _Unknown(self._guess)
        is_dag = self._task is self._dag  # Its callbacks get the context of whichever task is last.
        owners = [self._dag, *(self._dag.tasks if is_dag else [self._task])]
        params: Any = {name: value for owner in owners for name, value in templates.params(owner).items()}
        if kind == "manual":  # Whoever triggers the run gives the values, and any names if the DAG declares none.
            params = {name: value if value and isinstance(value, dict) else unknown for name, value in params.items()}
        return _shared_context(self._airflow, kind, self._guess) | {
            "dag": _Outline("dag", self._dag, ("dag_id",)),
            "task": unknown if is_dag or is_mapped_operator(self._task) else _Outline("task", self._task),
            "params": _Params(params) if params or kind != "manual" else unknown,
            **dict.fromkeys(self._added, unknown),
        }

    def _compile(self, text: str) -> Any:
        """Compiling is the slow part, and most templates differ only in the plain text round their tags."""
        if self._dag.jinja_environment_kwargs or self._dag.user_defined_filters:
            return self._env.from_string(text)
        if (tags := re.sub(r"(\A|[}%]\})[^{}]*(?=\{[{%]|\Z)", r"\1", text)) not in _compiled:
            _compiled[tags] = self._env.compile(text)
        return self._env.template_class.from_code(self._env, _compiled[tags], self._env.make_globals(None))

    @functools.cached_property
    def _env(self) -> Any:
        env = self._dag.get_template_env(force_sandboxed=True)
        env.getattr, env.getitem = self._looking(env.getattr), self._looking(env.getitem)
        call = env.call
        env.call = lambda context, function, /, *args, **kwargs: self._call(
            function, args, kwargs, lambda: call(context, function, *args, **kwargs)
        )
        env.filters = {name: self._filtering(function) for name, function in env.filters.items()}
        env.optimized = False
        return env

    def _looking(self, look_up: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def look(owner: Any, key: Any) -> Any:
            if isinstance(owner, _Outline) and isinstance(key, str):
                if key in owner.facts and hasattr(owner.real, key):
                    return getattr(owner.real, key)
                if hasattr(type(owner.real), key) or key in dir(owner.real):
                    return _Unknown(self._guess, (owner.name, key))
                return self._env.undefined(f"{owner.name} has no attribute {key!r}")
            if isinstance(owner, _Unknown):
                if key != "get":
                    self._ask(owner._path, key)
                return _Unknown(self._guess, (*owner._path, str(key)))
            if _MARK in repr(key) or (isinstance(owner, str) and _MARK in owner):
                return _Unknown(self._guess)
            return look_up(owner, key)

        return look

    def _filtering(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def filtered(*args: Any, **kwargs: Any) -> Any:
            if function is jinja2.filters.do_default:
                absent = isinstance(args[0], _Unknown) and not args[0]
                return function(jinja2.Undefined() if absent else args[0], *args[1:], **kwargs)
            given = args[1:] if hasattr(function, "jinja_pass_arg") else args
            return self._call(function, given, kwargs, lambda: function(*args, **kwargs))

        return filtered

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        if isinstance(function, jinja2.runtime.Macro | jinja2.Undefined) or function is jinja2.utils.Namespace:
            return call()
        values, owner = [*args, *kwargs.values()], type(getattr(function, "__self__", function))
        if owner in (list, dict) and getattr(function, "__name__", "") in _MUTATORS:
            return call()
        module = "" if isinstance(function, _Unknown) else getattr(function, "__module__", None) or owner.__module__
        if _HARMLESS.match(module) and _MARK not in repr(values):
            try:
                return call()
            except (TypeError, ValueError, AttributeError) as error:
                raise jinja2.TemplateRuntimeError(f"{type(error).__name__}: {error}") from None
        for value in values:
            if isinstance(value, jinja2.Undefined):
                str(value)  # Raises, unless the DAG allows undefined names.
        path = function._path if isinstance(function, _Unknown) else ()
        if path == ("ti", "xcom_pull"):
            given = dict(zip(("task_ids", "dag_id"), args, strict=False)) | kwargs
            task_ids, dag_id = given.get("task_ids"), given.get("dag_id") or self._dag.dag_id
            for task_id in task_ids if isinstance(task_ids, list | tuple) else [task_ids]:
                if isinstance(task_id, str) and _MARK not in repr([task_id, given.get("dag_id")]):
                    self.references.append(Reference("xcom_pull", dag_id, task_id))
        elif path[1:] == ("get",) and len(values) == 1:
            self._ask(path[:1], values[0])
        return _Unknown(self._guess)

    def _ask(self, path: tuple[str, ...], name: Any) -> None:
        if path in (("var",), ("conn",)) and isinstance(name, str) and _MARK not in name:
            (self.variables if path == ("var",) else self.connections).add(name)


def _is_written_upstream(task: Any, file: str) -> bool:
    """A worker reads a template file only as the task starts, so an earlier task may have made it."""
    above = task.get_flat_relatives(upstream=True) if hasattr(task, "task_id") else []
    named = re.compile(rf"(?<![\w.-]){re.escape(file.rpartition('/')[2])}")
    return any(named.search(text) and _WRITES.search(text) for text in map(templates.work_as_text, above))


@functools.cache
def _shared_context(airflow: AirflowAdapter, kind: str, guess: bool) -> dict[str, Any]:
    real, unknown = airflow.sample_context(kind), _Unknown(guess)
    return {
        # `type`, since `isinstance` would wake the lazy values, which ask the database.
        **{name: value if issubclass(type(value), str | datetime) else unknown for name, value in real.items()},
        **{name: _Unknown(kind == "asset-triggered") for name in real if name.startswith("triggering_")},
        **dict.fromkeys(("run_id", "task_instance_key_str"), unknown),
        **dict.fromkeys(("ti", "task_instance"), _Outline("ti", real["ti"])),
        "dag_run": _Outline("dag_run", real["dag_run"], _RUN_FACTS),
        "macros": real["macros"],
        "var": dict.fromkeys(("value", "json"), _Unknown(guess, ("var",))),
        "conn": _Unknown(guess, ("conn",)),
    }
