"""Where a DAG's tasks and edges go in a drawing that reads from left to right."""

from dataclasses import dataclass
from functools import lru_cache
from graphlib import TopologicalSorter
from types import SimpleNamespace

from grandalf.graphs import Edge, Graph, Vertex
from grandalf.layouts import SugiyamaLayout

from dagtest.report.records import Record

HEIGHT, MARGIN, LONGEST_LABEL = 28, 8, 40
# An edge costs a hidden vertex for each layer that it crosses. Past this many, long edges are not steered round tasks.
BEND_BUDGET = 5000


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    boxes: dict[str, tuple[int, int, int]]  # Each task's left, top and width.
    paths: dict[tuple[str, str], str]  # Each edge as an SVG path.


def draw(shape: Record) -> Drawing:
    return _draw(tuple((task_id, tuple(task["downstream"])) for task_id, task in sorted(shape["tasks"].items())))


def label(task_id: str) -> str:
    return task_id if len(task_id) <= LONGEST_LABEL else "…" + task_id[1 - LONGEST_LABEL :]


@lru_cache(maxsize=8)
def _draw(tasks: tuple[tuple[str, tuple[str, ...]], ...]) -> Drawing:
    links = [(task_id, other) for task_id, downstream in tasks for other in downstream]
    upstream: dict[str, list[str]] = {task_id: [] for task_id, _ in tasks}
    for source, target in links:
        upstream[target].append(source)
    layer: dict[str, int] = {}
    for task_id in TopologicalSorter(upstream).static_order():
        layer[task_id] = max((layer[other] + 1 for other in upstream[task_id]), default=0)

    # grandalf draws one connected graph from top to bottom: a hidden root joins the parts, and x and y are swapped.
    root, vertices = Vertex(), {task_id: Vertex() for task_id in upstream}
    root.view = SimpleNamespace(w=HEIGHT, h=0)
    for task_id, vertex in vertices.items():
        vertex.view = SimpleNamespace(w=HEIGHT, h=round(7.3 * len(label(task_id))) + 20)
    longest = 1 + BEND_BUDGET // (len(links) + 1)
    edges = {(a, b): Edge(vertices[a], vertices[b]) for a, b in links if layer[b] - layer[a] <= longest}
    stems = [Edge(root, vertex) for task_id, vertex in vertices.items() if not upstream[task_id]]
    layout = SugiyamaLayout(Graph([root, *vertices.values()], [*stems, *edges.values()]).C[0])
    layout.xspace, layout.yspace, layout.dw = 12, 44, 2
    layout.init_all(roots=[root], inverted_edges=[])
    layout.draw()

    placed = [vertex.view for column in layout.layers[1:] for vertex in column]
    top = min((view.xy[0] for view in placed), default=0) - HEIGHT / 2 - MARGIN

    def sides(vertex: Vertex) -> tuple[int, int, int]:
        y, x = vertex.view.xy
        left = round(x - vertex.view.h / 2 - layout.yspace + MARGIN)
        return left, left + round(vertex.view.h), round(y - top)

    paths = {}
    for source, target in links:
        bends = layout.ctrls.get(edges.get((source, target)), {})
        stops = [bends[rank] for rank in sorted(bends)] or [vertices[source], vertices[target]]
        _, x, y = sides(stops[0])
        path = f"M{x} {y}"
        for stop in stops[1:]:
            left, right, level = sides(stop)
            path += f"C{x + 22} {y} {left - 22} {level} {left} {level}" + ("" if stop is stops[-1] else f"H{right}")
            x, y = right, level
        paths[source, target] = path
    spots = {task_id: sides(vertex) for task_id, vertex in vertices.items()}
    width = max((right for _, right, _ in spots.values()), default=0) + MARGIN
    height = round(max((view.xy[0] - top for view in placed), default=0) + HEIGHT / 2 + MARGIN)
    boxes = {task_id: (left, y - HEIGHT // 2, right - left) for task_id, (left, right, y) in spots.items()}
    return Drawing(width, height, boxes, paths)
