"""A worker imports the project's modules afresh, so what one task changes in them must be hidden from the others."""

from collections import deque
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

_PLAIN = {str, int, float, bool, type(None)}
_CONTAINERS = (dict, list, set, deque, bytearray)


class Tracked:
    """A container, a class or a closure's variable, and what it held when the run began."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.baseline = self.copy()

    def _content(self) -> Any:
        if isinstance(self.holder, CellType):
            return [self.holder.cell_contents]
        return vars(self.holder) if isinstance(self.holder, type) else self.holder

    def copy(self) -> Any:
        return self._content().copy()

    @property
    def changed(self) -> bool:
        try:
            return bool(self._content() != self.baseline)
        except Exception:  # Only a value that was replaced is compared, and an array's `==` has no truth.
            return True

    def put(self, content: Any) -> None:
        holder = self.holder
        if isinstance(holder, CellType):
            [holder.cell_contents] = content
        elif isinstance(holder, type):
            for name in vars(holder).keys() - content.keys():
                delattr(holder, name)
            for name, value in content.items():
                if vars(holder).get(name, self) is not value:
                    setattr(holder, name, value)
        elif isinstance(holder, dict):
            # An import binds a submodule only once, so its name must stay.
            imported = {name: value for name, value in holder.items() if isinstance(value, ModuleType)}
            holder.clear()
            holder.update(imported | content)
        else:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(content)


class SharedData:
    """Finds the data that the project's own code could share between tasks, if they shared a process."""

    def __init__(self, is_ours: Callable[[str], bool], known: Container[int] = ()) -> None:
        self.tracked: list[Tracked] = []
        self.caches: list[Any] = []
        self._is_ours = is_ours
        self._known = known
        self.seen: set[int] = set()

    def add(self, holder: Any, values: Iterable[Any]) -> None:
        """Track `holder` itself, and all that can be reached from `values`."""
        pending = list(values)
        self._track(holder)
        while pending:
            value = pending.pop()
            if type(value) not in _PLAIN and id(value) not in self.seen and id(value) not in self._known:
                self.seen.add(id(value))
                pending.extend(self._visit(value))

    def _track(self, holder: Any) -> None:
        if holder is not None:
            with suppress(ValueError):  # A closure's variable may be unset.
                self.tracked.append(Tracked(holder))

    def _visit(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind.__module__ in ("builtins", "collections") and issubclass(kind, (*_CONTAINERS, tuple, CellType)):
            self._track(None if issubclass(kind, tuple) else value)
            with suppress(ValueError):
                return [value.cell_contents] if kind is CellType else value.values() if hasattr(kind, "keys") else value
        elif kind is FunctionType:
            if self._is_ours(value.__module__):
                return [*(value.__closure__ or ()), *(value.__defaults__ or ())]
        elif issubclass(kind, type):
            if self._is_ours(value.__module__) and kind is type:
                self._track(value)
                return vars(value).values()
        elif hasattr(kind, "cache_clear"):
            if self._is_ours(value.__module__):
                self.caches.append(value)
        elif kind is SimpleNamespace or self._is_ours(kind.__module__) or hasattr(kind, "template_fields"):
            is_operator = hasattr(kind, "execute") and hasattr(kind, "template_fields")  # Left to its own fiber.
            return [vars(value)] if kind.__dictoffset__ and not is_operator else ()
        return ()


class OwnData:
    """Code in this block sees its own changes to the shared data, and code outside it does not."""

    def __init__(self, *shared: SharedData) -> None:
        self._shared = shared
        self._own: dict[Tracked, Any] = {}
        for data in shared:
            for cache in data.caches:
                cache.cache_clear()

    def __enter__(self) -> None:
        for tracked, content in self._own.items():
            tracked.put(content)

    def __exit__(self, *_: object) -> None:
        self._own = {each: each.copy() for data in self._shared for each in data.tracked if each.changed}
        for tracked in self._own:
            tracked.put(tracked.baseline)
