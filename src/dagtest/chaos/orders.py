"""The orders in which a run's tasks can start. Each is a tuple of task ids, with upstream tasks first."""

import bisect
import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

Order = tuple[str, ...]


class Orders:
    def __init__(self, downstream: Mapping[str, Iterable[str]], started: Iterable[str]) -> None:
        places = {task_id: place for place, task_id in enumerate(dict.fromkeys([*started, *downstream]))}
        self._below = {task_id: set(downstream[task_id]) for task_id in downstream}
        self.usual = self._sorted(places.__getitem__)
        self._close()

    def keep(self, *pairs: tuple[str, str]) -> None:
        """From now on, these start in their usual order."""
        for first, second in pairs:
            self._below[first].add(second)
        self._close()

    def others(self, may_matter: Callable[[str, str], bool]) -> Iterator[Order]:
        """A few orders in which, between them, each two tasks that can swap places and that may matter do so."""
        # Neighbours first, since their swaps bring most of the others with them.
        apart = (pair for gap in range(1, len(self.usual)) for pair in zip(self.usual, self.usual[gap:], strict=False))
        pairs = [(a, b) for a, b in apart if b not in self._below[a] and may_matter(a, b)]
        while pairs := [(a, b) for a, b in pairs if b not in self._below[a]]:
            bound, kept = {task_id: set(below) for task_id, below in self._below.items()}, self._below
            for first, second in pairs:  # Swap each pair that the earlier swaps leave free.
                if second not in bound[first] and first not in bound[second]:
                    later = {first, *bound[first]}
                    for below in (bound[second], *(each for each in bound.values() if second in each)):
                        if first not in below:
                            below |= later
            yield tuple(sorted(self.usual, key=lambda task_id: -len(bound[task_id])))
            if self._below is kept:  # Else a fault was found in that order, and may have hidden another.
                pairs = [(a, b) for a, b in pairs if a not in bound[b]]

    def first_bad_swap(self, bad: Order, is_bad: Callable[[Order], bool]) -> tuple[str, str, Order]:
        """Swap neighbours, from the usual order to a bad one. Gives the two whose swap does it, and that order."""
        place = {task_id: at for at, task_id in enumerate(bad)}
        swaps = [
            at
            for end, task_id in enumerate(self.usual)
            for at in range(end, sum(place[each] < place[task_id] for each in self.usual[:end]), -1)
        ]

        def after(count: int) -> list[str]:
            order = list(self.usual)
            for at in swaps[:count]:
                order[at - 1], order[at] = order[at], order[at - 1]
            return order

        count = bisect.bisect_left(range(len(swaps)), True, lo=1, key=lambda count: is_bad(tuple(after(count))))
        order, at = after(count), swaps[count - 1]
        return order[at], order[at - 1], tuple(order)

    def _sorted(self, place: Callable[[str], int]) -> Order:
        waits = Counter(task_id for below in self._below.values() for task_id in below)
        ready, order = sorted((place(each), each) for each in self._below if not waits[each]), []
        while ready:
            order.append(task_id := heapq.heappop(ready)[1])
            for each in self._below[task_id]:
                waits[each] -= 1
                if not waits[each]:
                    heapq.heappush(ready, (place(each), each))
        return tuple(order)

    def _close(self) -> None:
        """Make `_below` hold all that is downstream, and not only directly."""
        below: dict[str, set[str]] = {}
        for task_id in reversed(self.usual):
            below[task_id] = self._below[task_id].union(*(below[each] for each in self._below[task_id]))
        self._below = below

    def below(self, task_id: str) -> set[str]:
        return self._below[task_id]
