"""Every patch of code that is not ours. `python -m dagtest.adapter.registry` lists those of the installed Airflow."""

import importlib

from dagtest.patching import REGISTRY, Patch
from dagtest.sandbox.files.home import AirflowHome
from dagtest.tracebacks import OUR_PACKAGE
from dagtest.versions import since


def all_patches() -> list[Patch]:
    """Each is declared beside the code that needs it. This imports all of that, and so Airflow too."""
    for path in (path for name in ("adapter", "services", "sandbox") for path in (OUR_PACKAGE / name).rglob("*.py")):
        if path.parent.name != ("v2" if since(3) else "v3"):
            parts = path.relative_to(OUR_PACKAGE.parent).with_suffix("").parts
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
    return sorted((patch for patch in REGISTRY if patch.target), key=lambda patch: str(patch.target))


if __name__ == "__main__":
    AirflowHome().enforce()
    for each in all_patches():
        print(f"{each.target}\n    {'Speeds up' if each.is_shortcut else 'Mends'}: {each.reason}")
