"""Puts together what chaos and mutation found in each process, the same whichever of them ran which test."""

from collections.abc import Mapping
from typing import Any

from dagtest.checks.findings import Finding


class Verdict:
    def __init__(self, has_chaos: bool, has_mutants: bool, least_noticed: float | None) -> None:
        self._has_chaos, self._has_mutants, self._least = has_chaos, has_mutants, least_noticed
        self._faults: list[dict[str, Any]] = []
        self._tasks: dict[str, bool] = {}
        self._mutants: dict[tuple[str, ...], dict[str, Any]] = {}
        self._unrepeatable: list[str] = []
        self._has_crashed = False

    def add(self, found: Mapping[str, Any]) -> None:
        self._faults += found.get("faults", [])
        self._tasks |= {
            name: is_examined or self._tasks.get(name, False) for name, is_examined in found.get("tasks", {}).items()
        }
        self._unrepeatable += found.get("unrepeatable", [])
        self._has_crashed |= "crashed" in found
        for each in found.get("mutants", []):
            key = tuple(each[name] or "" for name in ("dag_id", "task_id", "argument", "change"))
            self._mutants[key] = min(self._mutants.get(key, each), each, key=lambda mutant: mutant["survived"])

    def for_the_report(self) -> dict[str, Any]:
        chaos = {
            "findings": self._each_once(False),
            "notes": self._each_once(True),
            "examined": sum(self._tasks.values()),
        }
        chaos["not_examined"] = sorted(name for name, is_examined in self._tasks.items() if not is_examined)
        mutants = [self._mutants[key] for key in sorted(self._mutants)]
        return ({"chaos": chaos} if self._has_chaos else {}) | ({"mutants": mutants} if self._has_mutants else {})

    @property
    def findings(self) -> list[Finding]:
        return list(map(_finding, self._each_once(False)))

    @property
    def failure(self) -> str:
        reasons = [f"Chaos has {_count(len(self.findings), 'finding')}."] * bool(self.findings)
        if self._least and self._share < self._least:
            share = int(self._share * 10) / 10
            reasons.append(f"The tests noticed {share:g}% of the mutants, under the required {self._least:g}%.")
        return " ".join(reasons + ["A worker crashed, so the results are not whole."] * self._has_crashed)

    def sections(self) -> dict[str, list[str]]:
        report, sections = self.for_the_report(), {}
        if chaos := report.get("chaos"):
            sections["chaos"] = lines = [str(_finding(each)) for each in (*chaos["findings"], *chaos["notes"])]
            lines.append(f"{_count(len(chaos['findings']), 'finding')} in {_count(chaos['examined'], 'task')}.")
            if left := chaos["not_examined"]:
                names = ", ".join(left[:10] + ["..."] * (len(left) > 10))
                lines.append(f"{_count(len(left), 'task')} not examined (stubbed, mocked, or in no sound run): {names}")
        if self._has_mutants:
            survivors = [each for each in report["mutants"] if each["survived"]]
            sections["mutants"] = lines = list(map(_survivor, survivors))
            lines += [f"Left out, since it fails when it runs again: {name}" for name in sorted(self._unrepeatable)]
            noticed = len(self._mutants) - len(survivors)
            lines.append(
                f"The tests noticed {noticed} of {_count(len(self._mutants), 'mutant')} ({int(self._share)}%)."
            )
        return sections

    @property
    def _share(self) -> float:
        return 100 * sum(not each["survived"] for each in self._mutants.values()) / (len(self._mutants) or 1)

    def _each_once(self, notes: bool) -> list[dict[str, Any]]:
        """With the evidence from the first test by name."""
        faults: dict[Any, dict[str, Any]] = {}
        for each in sorted(self._faults, key=lambda each: each["test"]):
            if (each["name"] == "note") == notes:
                faults.setdefault(
                    (each["file"], each["dag_id"], each["name"], *each["task_ids"], each["cause"] * notes), each
                )
        return [faults[key] for key in sorted(faults)]


def _finding(fault: Mapping[str, Any]) -> Finding:
    return Finding(**{name: value for name, value in fault.items() if name not in ("task_ids", "test")})


def _survivor(mutant: Mapping[str, Any]) -> str:
    task = f", task {mutant['task_id']!r}" * bool(mutant["task_id"])
    return "[survived] DAG {dag_id!r}{task}, {argument}: {change}. To catch it, {hint}.".format(task=task, **mutant)


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"
