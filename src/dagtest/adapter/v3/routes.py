"""The routes of Airflow 3's execution API, each imported and analysed only when a request needs it."""

import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

from dagtest.patching import Patch, PatchGroup, speeds_up

_PACKAGE = "airflow.api_fastapi.execution_api.routes"
_KEPT_OPTIONS = ("status_code", "response_model", "response_model_exclude_unset")
# One rare route calls into it, and it imports the whole public API.
_PUBLIC_SERVICES = "airflow.api_fastapi.core_api.services.public.dag_run"
# svcs imports these web frameworks if they are installed, and does without if not.
_UNUSED = ("svcs.aiohttp", "svcs.flask")
_TAKING_NOTES = PatchGroup()
_WITHOUT_THE_APP = Patch(f"{_PACKAGE}:execution_api_router", "Only the routes in use are imported.", is_shortcut=True)


class Route:
    def __init__(self, path: str, endpoint: Callable[..., Any], options: dict[str, Any]) -> None:
        self.path, self.endpoint, self.options = path, endpoint, options

    def match(self, method: str, path: str) -> Any:
        return method in self.options["methods"] and self._pattern.match(path)

    @functools.cached_property
    def _pattern(self) -> Any:
        from starlette.routing import compile_path

        return compile_path(self.path)[0]

    @functools.cached_property
    def analysed(self) -> Any:
        from fastapi.routing import APIRoute

        options = {name: self.options[name] for name in _KEPT_OPTIONS if name in self.options}
        return APIRoute(self.path, self.endpoint, **options)


class Routes:
    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}
        self._loaded: dict[str, list[Route]] = {}

    def find(self, method: str, path: str) -> tuple[Route, dict[str, str]] | None:
        """The route with its path's values. None also if Airflow declares its routes in a new way."""
        try:
            if self._prefixes:  # Some of the others can be imported only after this one.
                self._of("/task-instances", "task_instances")
            for prefix, name in self._prefixes:
                for route in self._of(prefix, name) if prefix and path.startswith(prefix) else []:
                    if match := route.match(method, path):
                        return route, match.groupdict()
        except (ImportError, AttributeError, LookupError, TypeError):
            self._prefixes = []
        return None

    @functools.cached_property
    def _prefixes(self) -> list[tuple[str, str]]:
        """Run the package's `__init__` with each module's name standing in for its router."""
        if not (_WITHOUT_THE_APP.is_wanted and all(each.is_open for each in _TAKING_NOTES)):
            return []
        with self._declaring():
            spec = importlib.util.find_spec(_PACKAGE)
            if not (spec and spec.loader):
                raise ImportError(_PACKAGE)
            package = sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)

            def stand_in(name: str) -> Any:
                return SimpleNamespace(router=SimpleNamespace(declared=[Route("", str, {"module": name})]))

            blank = vars(package).copy()
            vars(package)["__getattr__"] = stand_in
            spec.loader.exec_module(package)
            declared = package.execution_api_router.declared
            vars(package).clear()
            vars(package).update(blank)
            return [(route.path, route.options["module"]) for route in declared]

    def _of(self, prefix: str, name: str) -> list[Route]:
        if name not in self._loaded:
            with self._declaring():
                declared = importlib.import_module(f"{_PACKAGE}.{name}").router.declared
            self._loaded[name] = [Route(prefix + route.path, route.endpoint, route.options) for route in declared]
        return self._loaded[name]

    @contextmanager
    def _declaring(self) -> Iterator[None]:
        """FastAPI's routers only take notes. Modules made so are kept from the stock server."""
        stock = _take_route_modules()
        deferred = {_PUBLIC_SERVICES: _Deferred(_PUBLIC_SERVICES), **dict.fromkeys(_UNUSED)}
        deferred = {name: stand_in for name, stand_in in deferred.items() if name not in sys.modules}
        sys.modules.update(self._modules | deferred)  # type: ignore[arg-type]
        try:
            with _TAKING_NOTES.apply(), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            self._modules = _take_route_modules()
            for name in deferred:
                del sys.modules[name]
            sys.modules.update(stock)


class _Deferred(ModuleType):
    """A module of functions, imported when one of them is called."""

    def __getattr__(self, name: str) -> Any:
        if not name.islower() or name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **options: getattr(importlib.import_module(self.__name__), name)(*args, **options)


def _take_route_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(_PACKAGE)}


@speeds_up("fastapi:APIRouter.add_api_route", _TAKING_NOTES)
def _add(_: Any, router: Any, path: str, endpoint: Any, **options: Any) -> None:
    """It analyses the route at once, and most routes are never used."""
    vars(router).setdefault("declared", []).append(Route(router.prefix + path, endpoint, options))


@speeds_up("fastapi:APIRouter.include_router", _TAKING_NOTES)
def _include(_: Any, router: Any, other: Any, *, prefix: str = "", **__: Any) -> None:
    """It analyses each of the routes again."""
    for route in vars(other).get("declared", []):
        router.add_api_route(prefix + route.path, route.endpoint, **route.options)


@speeds_up("cadwyn:VersionedAPIRouter.only_exists_in_older_versions", _TAKING_NOTES)
def _retire(_: Any, router: Any, endpoint: Any) -> Any:
    """Only the newest version of the API is served."""
    router.declared = [route for route in router.declared if route.endpoint is not endpoint]
    return endpoint
