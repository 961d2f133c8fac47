"""The one way in which dagtest changes code that is not its own. `adapter.registry` lists every such change."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

import wrapt

from dagtest.errors import DagtestError
from dagtest.tracebacks import is_installed
from dagtest.versions import Version, by_version

REGISTRY: list["Patch"] = []

Target = str | Mapping[Version, str | None]
"""`module:Class.name`. One that differs between Airflow versions is a table for `by_version`."""


class MissingTarget(DagtestError):
    pass


@dataclass(eq=False)
class Patch:
    """One change to code that is not ours. It mends what would be wrong, unless it is a shortcut, which only speeds up.

    One with no `build` replaces nothing: our code does its target's work, or counts on its insides, if it `is_open`.
    """

    targets: Target
    reason: str
    build: Callable[..., Any] | None = None
    """Gets the state that `apply` was given and the original, and gives the replacement."""
    is_shortcut: bool = False
    is_new: bool = False  # Whether the name is one that the target's class does not have yet.

    def __post_init__(self) -> None:
        REGISTRY.append(self)

    @functools.cached_property
    def target(self) -> str | None:
        """None if the patch is not for the installed Airflow."""
        return self.targets if isinstance(self.targets, str) else by_version(self.targets)

    @property
    def is_wanted(self) -> bool:
        return self.target is not None and not (self.is_shortcut and os.environ.get("DAGTEST_SHORTCUTS") == "off")

    @property
    def is_open(self) -> bool:
        return self.find() is not None

    def find(self, owner: Any = None) -> tuple[Any, str] | None:
        """What holds the target, and its name there. If it has moved, a shortcut closes and a mend raises."""
        if not self.is_wanted:
            return None
        module, _, path = str(self.target).partition(":")
        *outer, name = path.split(".")
        try:
            owner = functools.reduce(getattr, outer, importlib.import_module(module)) if owner is None else owner
            if not self.is_new:
                _read(owner, name)
        except (ImportError, AttributeError) as error:
            self._miss(str(error))
            return None
        return owner, name

    def apply(self, *state: Any, to: Any = None) -> ExitStack:
        """Patch the target, or only the one object `to`. Close the result, or use it in `with`, to undo that."""
        undo = ExitStack()
        if (found := self.find(to)) and self.build:
            owner, name = found
            original = None if self.is_new else _read(owner, name)
            was_own = name in getattr(owner, "__dict__", ())
            # An operator does more in its own __setattr__.
            write: Any = setattr if to is None or isinstance(to, type) else object.__setattr__
            write(owner, name, self.build(*state, original))
            if name == "__new__":  # Python cannot take this one out of a class again (bpo-25731).
                undo.callback(write, owner, name, staticmethod(lambda cls, *_, **__: object.__new__(cls)))
            elif not was_own and name in getattr(owner, "__dict__", ()):
                undo.callback(delattr, owner, name)
            else:
                undo.callback(write, owner, name, original)
        return undo

    def apply_on_import(self, *state: Any) -> ExitStack:
        """As `apply`, but only once something else imports the target's module, which need not be installed."""
        undo, pending = ExitStack(), [self]
        undo.callback(pending.clear)
        name = str(self.target).partition(":")[0]

        def apply(module: ModuleType) -> None:
            try:
                if pending:
                    undo.enter_context(self.apply(*state))
            except MissingTarget:
                if is_installed(module):  # Else it is a mock, or a project's own module of that name.
                    raise

        def look_inside(package: ModuleType) -> None:
            if pending and is_installed(package) and not PathFinder.find_spec(name, getattr(package, "__path__", [])):
                self._miss(f"No module named {name!r}")

        if self.is_wanted:
            wrapt.register_post_import_hook(apply, name)
            if "." in name and name not in sys.modules:
                wrapt.register_post_import_hook(look_inside, name.rpartition(".")[0])
        return undo

    def _miss(self, cause: str) -> None:
        if not self.is_shortcut:
            raise MissingTarget(
                f"dagtest must patch {self.target}, and the installed version has no such name ({cause}). "
                f"Upgrade dagtest, or install a version that it supports. The patch is for this: {self.reason}"
            ) from None


class PatchGroup(list[Patch]):
    """Patches that are applied together, with the same state."""

    def apply(self, *state: Any, on_import: bool = False) -> ExitStack:
        with ExitStack() as undo:
            for each in self:
                undo.enter_context(each.apply_on_import(*state) if on_import else each.apply(*state))
            return undo.pop_all()


def mends(target: Target, group: PatchGroup | None = None, **options: bool) -> Callable[[Callable[..., Any]], Patch]:
    """Make a patch of a function that is called in the target's place. Its docstring is the reason.

    It gets the state that `apply` was given, then the original, then the call's own arguments.
    """

    def declare(function: Callable[..., Any]) -> Patch:
        def build(*given: Any) -> Any:
            *state, original = given
            return _stand_in(functools.partial(function, *state), original, str(patch.target))

        patch = Patch(target, " ".join((function.__doc__ or "").split()), build, **options)
        if group is not None:
            group.append(patch)
        return patch

    return declare


speeds_up = functools.partial(mends, is_shortcut=True)


def skips(target: Target, reason: str, gives: Any = None, *, is_shortcut: bool = False) -> Patch:
    """A patch under which the target does nothing."""
    return Patch(target, reason, lambda *_: lambda *_, **__: gives, is_shortcut)


def remembers(target: Target, reason: str) -> Patch:
    """A shortcut under which the target is called once for the same arguments."""
    return Patch(target, reason, functools.lru_cache(maxsize=256), is_shortcut=True)


def after_import(module: str, call: Callable[[Any], None]) -> None:
    wrapt.register_post_import_hook(call, module)


@contextmanager
def swapped(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes for a while: those of our own objects, or public settings such as a logger's handlers."""
    with ExitStack() as undo:
        for name, value in values.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _read(owner: Any, name: str) -> Any:
    return inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)


def _stand_in(function: Callable[..., Any], original: Any, target: str) -> Any:
    if isinstance(original, staticmethod | classmethod):
        return type(original)(_stand_in(function, original.__func__, target))
    if isinstance(original, type):  # It can still be subclassed.
        return wrapt.FunctionWrapper(original, lambda real, _, args, kwargs: function(real, *args, **kwargs))

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return function(original, *args, **kwargs)

    patched.__module__, _, patched.__qualname__ = target.partition(":")  # So that pickle finds it.
    return patched
