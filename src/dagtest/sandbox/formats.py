"""Reads YAML, JSON and .env files without guessing types: `NO`, `0150` and `12:30` stay as typed."""

import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from dagtest.scalars import Bare

MAX_CHARACTERS = 5_000_000
MAX_VALUES = 200_000


def read(path: Path) -> Any:
    """The file's content. A ValueError names the cause and never quotes a value, which may be a secret."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
        if not text.strip():
            return None
        if path.suffix == ".json":
            return json.loads(text, object_pairs_hook=_unique, parse_int=Bare, parse_float=Bare, parse_constant=Bare)
        return _unique(_env_pairs(text)) if path.name.endswith(".env") else _Yaml().read(text)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"(alias|anchor|handle) '.*", r"\1", str(error.problem))
        raise ValueError(f"line {line}: {problem}. Check the indentation, and put the value in quotes") from None
    except (yaml.YAMLError, OSError) as error:
        raise ValueError(str(error)) from None


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"duplicate key {key!r}. Keep one")
        found[key] = value
    return found


def _env_pairs(text: str) -> Iterable[tuple[str, str]]:
    from dotenv.parser import parse_stream

    for key, value, (source, line), error in parse_stream(io.StringIO(text)):
        if error or (key and value is None):
            line += source[: -len(source.lstrip())].count("\n")
            raise ValueError(f"line {line} is not NAME=value")
        if key and value is not None:
            # Airflow exports JSON without quotes, where dotenv would take " #" in a password for a comment.
            written = source.partition("=")[2].strip()
            yield key, written if written[:1] + written[-1:] in ("{}", "[]") else value


class _Yaml:
    def __init__(self) -> None:
        self.values = self.characters = 0

    def read(self, text: str) -> Any:
        node = yaml.compose(text, yaml.SafeLoader)
        return node and self.value(node)

    def value(self, node: yaml.Node) -> Any:
        self.values += 1
        self.characters += len(node.value)
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise ValueError(f"it expands to over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node)
        assert isinstance(node, yaml.ScalarNode)
        written = node.end_mark.index - node.start_mark.index
        if not node.tag.startswith("tag:yaml.org") or (written and not node.value and not node.style):
            raise _at(node, "a value that starts with ! or & needs quotes")
        forced_text = node.tag.endswith(":str") and written > len(node.value)
        return node.value if node.style or forced_text else Bare(node.value)

    def mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _at(key, "a value that starts with {{ needs quotes")
            if key.value in own:
                raise _at(key, f"duplicate key {key.value!r}. Keep one")
            value = self.value(item)
            if not key.tag.endswith(":merge"):
                own[key.value] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise _at(key, "<< takes a mapping")
                merged = base | merged
        return merged | own


def _at(node: yaml.Node, problem: str) -> ValueError:
    return ValueError(f"line {node.start_mark.line + 1}: {problem}")
