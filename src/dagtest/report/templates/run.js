// One run: its facts, its graph, its timeline and the details of a task.

const WAITS = {up_for_retry: "to retry", up_for_reschedule: "between pokes", deferred: "for its trigger",
  awaiting_input: "for a person"};
const nameOf = task => task.map_name ? `${task.name.replace(/\[\d+]$/, "")}[${task.map_name}]` : task.name;
const when = run => moment(run.logical_date ?? run.started);
const noteOf = ({state, instances, tries, stubbed}) => instances.length
  ? `${instances.filter(each => each.state === state).length} of ${instances.length} ${words(state)}`
  : words(state) + (tries > 1 ? ` · ${tries} tries` : stubbed ? " · stub" : "");

function runView(test, number) {
  const run = test.runs[number], place = {test: test.name, run: number};
  const shape = run.shape ?? dags.get(run.dag_id), byId = new Map(run.tasks.map(task => [task.id, task]));
  const linkTo = at => el("a", to({...place, run: at}), `${test.runs[at].dag_id} `, chip(test.runs[at].state));
  const children = [...test.runs.keys()].filter(at => test.runs[at].parent === number);
  const facts = [["Logical date", run.logical_date && moment(run.logical_date)],
    ["Data interval", run.data_interval?.map(moment).join(" → ")], ["Took", duration(run.elapsed)],
    ["Triggered by", run.parent !== null && linkTo(run.parent)], ["Triggered", children.length && children.map(linkTo)],
    ["Callbacks", run.callbacks.join(", ")]];
  const head = card([shape.file ? el("a", to({dag: run.dag_id}), run.dag_id) : run.dag_id, chip(run.state)],
    `${words(run.run_type)} run`,
    el("div.facts", facts.map(([name, value]) => value && el("div", el("h4", name), value))),
    part("Why it failed", run.reason, "failed"), part("Conf", run.conf !== "{}" && run.conf), outside(run));
  const tasks = shape.tasks.map(task => ({...task, state: byId.get(task.id)?.state,
    note: byId.has(task.id) ? noteOf(byId.get(task.id)) : "not run"}));
  const first = run.tasks.find(task => task.state === "failed") ?? run.tasks[0];
  return workspace(head, graph(tasks, place, shape.file ? marksOf(run.dag_id) : []), timeline(run, place), first?.id,
    (id, instance) => taskView(byId.get(id), tasks.find(task => task.id === id), instance, {...place, task: id}));
}

/** A graph, with a panel that `describe` fills for the task in the address, or else for `firstId`. */
function workspace(head, drawn, rest, firstId, describe) {
  const panel = el("aside.card", {tabindex: -1, "aria-label": "Task"});
  let open;
  const onkeydown = ({key}) => { if (key === "Escape") go({...here(), task: undefined, instance: undefined}); };
  return Object.assign(el("div", {onkeydown}, head, el("div.workspace", drawn, panel, rest)), {
    select(place) {
      drawn.select(place.task, place.task ?? open ?? firstId);
      panel.replaceChildren(el("div", describe(place.task ?? firstId, place.instance)));
      panel.scrollTop = 0;
      for (const link of rest.querySelectorAll("a")) link.ariaCurrent = link.hash === location.hash || null;
      if (place.task) panel.focus({preventScroll: true}); else drawn.focusOn(open);
      if (place.task) panel.querySelector("h2").scrollIntoView({block: "nearest"});
      open = place.task;
    },
  });
}

function taskView(whole, shape, instance, place) {
  if (!whole) return el("h2", place.task, chip(null, "not in this run"));
  const {instances} = whole, telling = worst(instances.map(each => each.state));
  const task = instances[Number(instance)] ?? instances.find(each => each.state === telling) ?? whole;
  return [el("h2", el("code", nameOf(task)), chip(task.state), task.stubbed && chip("stubbed")),
    el("small", `${shape.operator} · ${shape.trigger_rule}`), task.reason && el(`p.why.${task.state}`, task.reason),
    instances.length && [el("h4", count(instances.length, "instance")), el("nav.instances", instances.map((each, at) =>
      el(`a.chip.${each.state ?? ""}`, to({...place, instance: at}), {"aria-current": each === task},
        {title: words(each.state)}, each.map_name ?? each.name.slice(whole.name.length))))],
    task.attempts.map((attempt, at) => tryView(attempt, at, task.spans.filter(span =>
      task.attempts.findLast(each => each.started_at <= span.start) === attempt))),
    !task.attempts.length && [part("Error", task.traceback || task.error, "failed"), part("Log", task.log)],
    part("Result", task.output), outside(task), part("Callbacks", task.callbacks.join(", ")),
    task.rendered.length && [el("h4", "Rendered fields"), fields(task.rendered)],
    task.xcoms.length && [el("h4", "Other XComs"), fields(task.xcoms)]];
}

function tryView(attempt, at, spans) {
  const {started_at: start, ended_at: end} = attempt;
  const waits = Object.keys(WAITS).map(kind => {
    const some = spans.filter(span => span.kind === kind);
    const length = duration(some.reduce((sum, span) => sum + seconds(span.start, span.end), 0));
    return some.length && el(`p.wait.${kind}`, `Waited ${length} ${WAITS[kind]}`, some[1] && `, ${some.length} waits`);
  });
  return [el(`section.try.${attempt.state ?? ""}`, el("h3", `Try ${at + 1}`, chip(attempt.state),
    el("small", moment(start), end && ` → ${moment(end).slice(11)} · ${duration(seconds(start, end))}`)),
    waits.slice(1), part("Error", attempt.traceback || attempt.error, "failed"), part("Log", attempt.log)), waits[0]];
}

/** What a task, or the code outside a run's tasks, did to the world. */
function outside({requests, effects, emails = []}) {
  const entries = (title, all, describe, mostOpen) => {
    const texts = all.map(each => JSON.stringify({...each, at: 0}));
    let first; // Of the same ones in a row, as when a sensor polls.
    const alike = [...Map.groupBy(all, (_, at) => first = texts[at] === texts[at - 1] ? first : at).values()];
    return all.length && [el("h4", title), alike.map(some => {
      const [kind, name, ...body] = describe(some[0]), has = body.some(Boolean);
      const line = [kind, el("code", name), some[1] && el("small", `${some.length} times`)];
      return el(has ? "details.entry" : "div.entry", alike.length <= mostOpen && {open: ""},
        el(has ? "summary" : "p", line), body);
    })];
  };
  const others = effects.filter(({service}) => service !== "http" && !(service === "email" && emails.length));
  const sent = emails.map(({to, ...rest}) => ({service: "email", action: "send", target: to.join(", "),
    detail: Object.entries(rest).map(([name, value]) => [name, String(value)]).filter(([, text]) => text)}));
  return [entries("Effects", [...others, ...sent], ({service, action, target, detail}) =>
    [chip(action, `${service} ${action}`), target, fields(detail)], 10),
  entries("Requests", requests, ({method, url, status, body, reply}) =>
    [chip(status && (status < 400 ? "success" : "failed"), `${status ?? "no status"}`), `${method} ${url}`,
      part("Sent", body), part("Reply", reply)], 1)];
}

/** Tries take milliseconds and waits take hours, so the time between two events is drawn by its logarithm. */
function timeline(run, place) {
  const rows = run.tasks.flatMap(task => task.instances.length
    ? task.instances.map((each, instance) => [each, {task: task.id, instance}]) : [[task, {task: task.id}]]);
  const times = [...new Set(rows.flatMap(([task]) => task.spans.flatMap(span => [span.start, span.end])))].sort();
  let total = 0;
  const offsets = new Map(times.map((time, at) => [time, total += at && 1 + Math.log1p(seconds(times[at - 1], time))]));
  const percent = time => 100 * offsets.get(time) / (total || 1);
  const bar = ({kind, start, end, try_number}, at, spans) => {
    const state = kind !== "running" ? `${kind}.idle` : spans[at + 1]?.kind === "up_for_retry" ? "failed" : "";
    return el(`i.${state}`, {style: `left:${percent(start)}%;width:${percent(end) - percent(start)}%`,
      title: `Try ${try_number}: ${words(kind)} for ${duration(seconds(start, end))}`});
  };
  return card("Timeline", "virtual time, with long waits shortened", rows.map(([task, where]) =>
    el("a.row.lanes", to({...place, ...where}), el("code", nameOf(task)), el("span", chip(task.state, noteOf(task))),
      el(`span.lane.${task.state ?? ""}`, task.spans.map(bar)),
      el("small", task.spans.length && duration(seconds(task.spans[0].start, task.spans.at(-1).end))))));
}

/** One DAG's runs by its tasks. The arrow keys go from run to run. */
function grid(test, numbers) {
  const runs = numbers.map(at => test.runs[at]), ids = [...new Set(runs.flatMap(run => run.tasks.map(t => t.id)))];
  const longest = Math.max(...runs.map(run => run.elapsed)) || 1, failed = runs.filter(run => run.failed).length;
  const columns = runs.map((run, at) => {
    const place = {test: test.name, run: numbers[at]}, states = new Map(run.tasks.map(task => [task.id, task.state]));
    const title = `${when(run)}: ${run.state} in ${duration(run.elapsed)}`;
    const bar = el("i", {style: `height:${20 + 80 * run.elapsed / longest}%`});
    const cell = task => el(`a.${states.get(task) ?? ""}`, to({...place, task}),
      {title: `${task}, ${when(run)}: ${words(states.get(task))}`, tabindex: -1});
    return el("div.column", {"data-run": numbers[at]}, el("small", at % 7 === 0 && when(run).slice(0, -3)),
      el(`a.top.${run.state}`, to(place), {title, tabindex: -1}, bar), ids.map(cell));
  });
  const onkeydown = event => {
    const at = numbers.indexOf(shown.run), last = runs.length - 1;
    const run = numbers[{ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: last}[event.key]];
    if (run !== undefined) { event.preventDefault(); go({test: test.name, run}); }
  };
  return card(runs[0].dag_id, count(runs.length, "run") + (failed ? `, ${failed} with failures` : ""),
    el("div.grid", el("div.names", el("small", "Duration"), ids.map(id => el("code", {title: id}, id))),
      el("div.columns", {tabindex: 0, role: "group", "aria-label": "Runs: use the arrow keys", onkeydown}, columns)));
}
