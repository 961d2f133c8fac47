// Where a DAG's tasks, groups and edges go in a drawing that reads from left to right.

const TASK_HEIGHT = 44, ROW_GAP = 12, COLUMN_GAP = 44, PADDING = 14, GROUP_TITLE = 20;
const label = id => id.length > 40 ? `…${id.slice(-39)}` : id;

/** Gives the boxes, outermost first, and the edges with their lanes `out` of and `in` to groups. */
function layOut(tasks, folded) {
  const root = {inner: [], lanes: []}, boxes = new Map(), chains = new Map(), edges = new Map();
  for (const task of tasks) {
    const names = [...task.groups, task.id], chain = [root];
    for (const id of names.slice(0, names.findIndex(name => folded.has(name)) + 1 || undefined)) {
      if (!boxes.has(id)) {
        const outer = chain.at(-1), text = label(id.startsWith(`${outer.id}.`) ? id.slice(outer.id.length + 1) : id);
        boxes.set(id, {id, text, tasks: [], inner: [], lanes: [], width: Math.max(128, 7.9 * text.length + 44)});
        outer.inner.push(boxes.get(id));
      }
      chain.push(boxes.get(id));
      chain.at(-1).tasks.push(task);
    }
    chains.set(task.id, chain);
  }
  for (const task of tasks) for (const other of task.downstream) {
    const [from, onto] = [chains.get(task.id), chains.get(other)], key = `${from.at(-1).id} ${onto.at(-1).id}`;
    if (from.at(-1) !== onto.at(-1) && !edges.has(key)) edges.set(key, {from, onto, pairs: [], out: [], in: []});
    edges.get(key)?.pairs.push([task.id, other]);
  }
  arrange(root, 0, [...edges.values()]);
  const shift = outer => [...outer.inner, ...outer.lanes].forEach(box => {
    Object.assign(box, {x: box.x + (outer.x ?? 0), y: box.y + (outer.y ?? 0)});
    if (box.inner) shift(box);
  });
  shift(root);
  return {width: root.width, height: root.height, boxes: [...boxes.values()], edges: [...edges.values()]};
}

/** Puts a group's boxes in columns, and sizes it. An edge gets a lane through each column that it crosses. */
function arrange(group, depth, allEdges) {
  if (!group.inner.length) return Object.assign(group, {height: TASK_HEIGHT, width: group.width ?? 0});
  const own = chain => chain[depth] === group ? chain[depth + 1] : null;
  const edges = allEdges.filter(edge => own(edge.from) || own(edge.onto));
  for (const box of group.inner) Object.assign(arrange(box, depth + 1, edges), {above: [], before: [], after: []});
  const links = edges.map(edge => [own(edge.from), own(edge.onto), edge]).filter(([from, onto]) => from !== onto);
  for (const [from, onto] of links) if (from && onto) onto.above.push(from);
  const columnOf = box => {
    if (box.column === undefined) {
      box.column = -1; // Two groups may each wait for the other.
      box.column = Math.max(-1, ...box.above.map(columnOf)) + 1;
    }
    return box.column;
  };
  const columns = [], lanes = new Map();
  for (const box of group.inner) (columns[columnOf(box)] ??= []).push(box);
  for (const [from, onto, edge] of links) {
    // Edges share their lanes with the others of their busier end.
    const [source, target] = [edge.from.at(-1), edge.onto.at(-1)], stops = [from];
    const isFanOut = !onto || (from && source.tasks[0].downstream.length >= onto.above.length);
    for (let column = (from?.column ?? -1) + 1; column < (onto?.column ?? columns.length); column++) {
      const key = isFanOut ? `${column} from ${source.id}` : `${column} to ${target.id}`;
      if (!lanes.has(key)) columns[column].push(lanes.set(key, {height: 0, width: 0, before: [], after: []}).get(key));
      stops.push(lanes.get(key));
    }
    from ? edge.out.push(...stops.slice(1)) : edge.in.unshift(...stops.slice(1));
    [...stops, onto].filter(Boolean).reduce((left, right) => (left.after.push(right), right.before.push(left), right));
  }
  for (const side of ["before", "after", "before"]) {
    for (const column of side === "before" ? columns : columns.toReversed()) stack(column, side);
  }
  const all = columns.flat(), top = Math.min(...all.map(box => box.y)) - PADDING - (depth ? GROUP_TITLE : 0);
  let x = PADDING;
  for (const column of columns) {
    const span = Math.max(...column.map(box => box.width));
    for (const box of column) Object.assign(box, {x, y: box.y - top, span});
    x += span + COLUMN_GAP;
  }
  const width = Math.max(group.width ?? 0, x - COLUMN_GAP + PADDING);
  const height = Math.max(...all.map(box => box.y + box.height)) + PADDING;
  return Object.assign(group, {width, height, lanes: [...lanes.values()]});
}

/** Moves each box as near to its neighbours on one side as the others in its column let it. */
function stack(column, side) {
  const middle = box => (box.y ?? 0) + box.height / 2;
  for (const box of column) {
    const near = [...new Set(box[side])].map(middle);
    box.aim = near.length ? near.reduce((sum, y) => sum + y) / near.length : box.y === undefined ? 0 : middle(box);
  }
  column.sort((a, b) => a.aim - b.aim);
  let floor = -Infinity, ceiling = Infinity;
  for (const box of column) floor = (box.y = Math.max(box.aim - box.height / 2, floor)) + box.height + ROW_GAP;
  for (const box of column.toReversed()) {
    const pushedUp = Math.min(box.aim - box.height / 2, ceiling - box.height);
    [box.y, ceiling] = [(box.y + pushedUp) / 2, pushedUp - ROW_GAP];
  }
}
