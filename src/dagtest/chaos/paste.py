"""The test that reproduces a finding: the passing test up to its run, then the disturbance and what must hold."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

_RUNNERS = ("run_dag", "run_task", "run_span", "run_backfill")


class Origin(NamedTuple):
    """Where a test makes a run."""

    test: str
    function: Callable[..., Any] | None
    line: int | None  # None if a fixture makes it.
    plain_call: str  # For a test that does not call a fixture of ours itself.
    params: dict[str, Any]

    def test_of(self, name: str, options: str, *then: str) -> str:
        """`options` are added to the call, whose result `then` has as `run`. `{again}` repeats the call."""
        tree: Any = ast.parse(f"def test(run_dag):\n    {'Add the set-up of ' + self.test!r}\n    {self.plain_call}")
        line = 3
        with suppress(OSError, TypeError, SyntaxError):
            lines, first = inspect.getsourcelines(self.function)  # type: ignore[arg-type]
            own = ast.parse(textwrap.dedent("".join(lines)))
            if self.line and _call_in(own, self.line - first + 1):
                tree, line = own, self.line - first + 1
        test = block = tree.body[0]
        call = _call_in(test, line)
        while hasattr(block, "body") and any(call in ast.walk(each) for each in block.body):
            at = next(at for at, each in enumerate(block.body) if call in ast.walk(each))
            body, block = block.body, block.body[at]
            del body[at + 1 :]
        added: Any = ast.parse(f"f({options})", mode="eval").body
        call.keywords = [each for each in call.keywords if each.arg not in (new.arg for new in added.keywords)]
        call.keywords += added.keywords
        last = "[-1]" * (call.func.id in ("run_span", "run_backfill"))
        lines = [
            f"run = {ast.unparse(call)}{last}",
            *(ast.unparse(call) if each == "{again}" else each for each in then),
        ]
        body[-1:] = ast.parse("\n".join(lines)).body
        marks = [each for each in test.decorator_list if re.match(r"[\w.]*parametrize", ast.unparse(each))]
        names = (
            {name for each in marks for name in re.findall(r"\w+", ast.unparse(each.args[0]))} if self.params else set()
        )
        if names and "indirect" not in "".join(map(ast.unparse, marks)):  # Only this one case is wanted.
            test.decorator_list = [each for each in test.decorator_list if each not in marks]
            test.args.args = [each for each in test.args.args if each.arg not in names]
            test.body[:0] = [
                ast.parse(f"{name} = {value!r}").body[0] for name, value in self.params.items() if name in names
            ]
        test.name = re.sub(r"\W", "_", name)
        if "stored_rows" in "".join(then) and "stored_rows" not in (each.arg for each in test.args.args):
            test.args.args.insert(len(test.args.args) - len(test.args.defaults), ast.arg("stored_rows"))
        return "from dagtest import after_work\n" * ("after_work" in options) + ast.unparse(tree)


def _call_in(tree: ast.AST, line: int) -> Any:
    calls = (each for each in ast.walk(tree) if isinstance(each, ast.Call) and getattr(each.func, "id", "") in _RUNNERS)
    return next((each for each in calls if each.lineno <= line <= (each.end_lineno or 0)), None)
