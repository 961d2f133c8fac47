// A DAG's graph, with search, zoom and folding.

/** `tasks` have a `state` and a `note`. Gives the element, with `select(taskId)` and `focusOn(taskId)`. */
function graph(tasks, place, marks, untaken = []) {
  const folded = new Set(), groups = tasks.flatMap(task => task.groups);
  const below = new Map(tasks.map(task => [task.id, task.downstream])), above = new Map(tasks.map(({id}) => [id, []]));
  for (const task of tasks) for (const other of task.downstream) above.get(other).push(task.id);
  let drawing, zoom, selected;

  const svg = el("svg:svg"), found = el("small", {role: "status"});
  const canvas = el("div.canvas", {role: "group", "aria-label": "Graph"}, svg, {
    onmousemove: event => { if (event.buttons === 1) canvas.scrollBy(-event.movementX, -event.movementY); },
    onwheel: event => { if (event.ctrlKey) { event.preventDefault(); scale(zoom * 0.995 ** event.deltaY); } },
  });
  const search = el("input", {type: "search", placeholder: "Find a task", "aria-label": "Find a task"}, {
    oninput: () => { reveal(matches()[0]); light(); },
    onkeydown: ({key}) => { if (key === "Enter" && matches().length) go({...place, task: matches()[0].id}); },
  });
  const button = (text, name, onclick) => el("button", {"aria-label": name, title: name, onclick}, text);
  const tools = el("div.tools", search, found,
    groups.length && button("Groups", "Fold or unfold all groups", () => fold(groups, !folded.size)),
    button("−", "Zoom out", () => scale(zoom / 1.3)), button("+", "Zoom in", () => scale(zoom * 1.3)),
    button("Fit", "Fit the graph", () => scale(Math.min(1, fitting(), (0.56 * innerHeight) / drawing.height))));

  const wanted = () => search.value.trim().toLowerCase(), shorter = (a, b) => a.id.length - b.id.length;
  const matches = () => tasks.filter(task => wanted() && task.id.toLowerCase().includes(wanted())).sort(shorter);
  const fitting = () => (canvas.clientWidth - 2) / drawing.width;
  const boxOf = id => drawing.boxes.find(box => box.id === id);

  function scale(factor) {
    const {scrollLeft, scrollTop, clientWidth, clientHeight} = canvas, before = zoom ?? factor;
    zoom = Math.min(3, Math.max(0.02, factor));
    Object.assign(svg.style, {width: `${drawing.width * zoom}px`, height: `${drawing.height * zoom}px`});
    const around = (start, size) => (start + size / 2) * zoom / before - size / 2;
    canvas.scrollTo(around(scrollLeft, clientWidth), around(scrollTop, clientHeight));
  }
  function fold(ids, isFolded) {
    for (const id of ids) folded[isFolded ? "add" : "delete"](id);
    draw();
    scale(zoom);
  }
  function reveal(task) {
    if (task?.groups.some(id => folded.has(id))) fold(task.groups, false);
    const box = boxOf(task?.id), {scrollLeft, scrollTop, clientWidth, clientHeight} = canvas;
    const centred = (at, size, start, room) =>
      at * zoom < start || (at + size) * zoom > start + room ? (at + size / 2) * zoom - room / 2 : start;
    if (box) canvas.scrollTo(centred(box.x, box.width, scrollLeft, clientWidth),
      centred(box.y, box.height, scrollTop, clientHeight));
  }

  function drawBox(box) {
    const {id, width, height} = box, [task] = box.tasks, isGroup = task.id !== id, isOpen = box.inner.length > 0;
    const state = worst(box.tasks.map(each => each.state));
    const note = isGroup ? count(box.tasks.length, "task") : task.note ?? words(state);
    const own = isOpen ? [] : marks.filter(mark => !mark.edge && box.tasks.some(t => mark.task_ids.includes(t.id)));
    const name = [`${id}: ${note}`, !isGroup && task.operator, ...own.map(mark => `${mark.kind}: ${mark.name}`)];
    const toggle = event => { event.preventDefault(); fold([id], isOpen); boxOf(id).node.focus(); };
    const action = !isGroup ? to({...place, task: id}) : {role: "button", tabindex: 0, "aria-expanded": isOpen,
      onclick: toggle, onkeydown: event => { if (["Enter", " "].includes(event.key)) toggle(event); }};
    box.node = el(`svg:${isGroup ? "g" : "a"}.${isOpen ? "group" : "box"}.${state ?? ""}`, action,
      {transform: `translate(${box.x} ${box.y})`, "data-id": id}, el("svg:title", name.filter(Boolean).join("\n")),
      el("svg:rect", {width, height, rx: 8}), isOpen && el("svg:rect.handle", {width, height: 28}),
      el("svg:text", {x: 12, y: 19}, isGroup && (isOpen ? "▾ " : "▸ "), box.text),
      !isOpen && el("svg:text.note", {x: 12, y: 35}, note),
      [...new Set(own.map(mark => mark.kind))].map((kind, at) => el(`svg:g.mark.${kind}`,
        {transform: `translate(${width - 12 - 20 * at} 1)`}, el("svg:circle", {r: 9}), el("svg:text", kind[0]))));
    return box.node;
  }
  function drawEdge(edge) {
    const [first, ...stops] = [edge.from.at(-1), ...edge.out, ...edge.in, edge.onto.at(-1)];
    const level = box => box.y + box.height / 2;
    const curves = stops.map((box, at) => {
      const last = stops[at - 1] ?? first, x = last.x + last.span, bend = Math.max(22, (box.x - x) / 2);
      return `H${x}C${x + bend} ${level(last)} ${box.x - bend} ${level(box)} ${box.x - 1} ${level(box)}`;
    });
    const isIn = pairs => edge.pairs.some(([a, b]) => pairs.some(pair => pair[0] === a && pair[1] === b));
    const kind = isIn(marks.filter(m => m.edge).map(m => m.task_ids)) ? "mutant" : isIn(untaken) ? "missed" : "";
    const d = `M${first.x + first.width} ${level(first)}${curves.join("")}m-5 -4l5 4m-5 4l5 -4`;
    return edge.node = el(`svg:path.${kind}`, {d});
  }
  function draw() {
    drawing = layOut(tasks, folded);
    svg.setAttribute("viewBox", `0 0 ${drawing.width} ${drawing.height}`);
    svg.replaceChildren(el("svg:g", drawing.edges.map(drawEdge)), el("svg:g", drawing.boxes.map(drawBox)));
    light();
  }

  /** Dims all but the search's matches, or else all but the selected task with what is upstream and downstream. */
  function light() {
    const reach = next => {
      const seen = new Set(next.has(selected) ? [selected] : []);
      for (const id of seen) for (const other of next.get(id)) seen.add(other);
      return seen;
    };
    const isSearch = wanted() !== "", hits = new Set(matches().map(task => task.id));
    const sides = isSearch ? [hits] : [reach(above), reach(below)], isAny = isSearch || sides[0].size > 0;
    found.textContent = isSearch ? `${hits.size} of ${tasks.length}` : count(tasks.length, "task");
    for (const box of drawing.boxes) {
      box.node.classList.toggle("dim", isAny && !box.tasks.some(task => sides.some(side => side.has(task.id))));
      box.node.classList.toggle("selected", box.id === selected);
    }
    for (const {node, pairs} of drawing.edges) {
      const isLit = pairs.some(pair => sides.some(side => pair.every(id => side.has(id))));
      node.classList.toggle("lit", isLit);
      node.classList.toggle("dim", isAny && !isLit);
    }
  }

  draw();
  return Object.assign(el("section.card.graph", tools, canvas), {
    focusOn: id => boxOf(id)?.node.focus(),
    select(id, shown = id) {
      if (!zoom) scale(Math.min(1, Math.max(0.7, fitting())));
      [selected, search.value] = [id, ""];
      reveal(tasks.find(task => task.id === shown));
      light();
    },
  });
}
