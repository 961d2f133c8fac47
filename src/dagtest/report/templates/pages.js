// The overview, a test's page and a DAG's page, and which of them the address asks for.

let report = JSON.parse(document.getElementById("data").textContent);
if (typeof report === "string") {
  const packed = new Blob([Uint8Array.from(atob(report), letter => letter.charCodeAt(0))]);
  report = await new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json();
}
const dags = new Map(report.dags.map(dag => [dag.dag_id, dag])), main = document.querySelector("main");
const marksOf = dagId => report.extras.flatMap(extra => extra.marks).filter(mark => mark.dag_id === dagId);
const hasFailed = test => ["failed", "error"].includes(test.outcome);
const COVERED = {ran: "ran", stubbed: "only stubbed", missed: "never ran"};

/** The line of a message that says what is wrong. Of a traceback, that is the exception's. */
const gist = text =>
  (/^Traceback .*\n(?:\s.*\n)*(.*)/.exec(text) ?? /^E +(\w[\w.]*: .*)/m.exec(text) ?? /(.*)/.exec(text))[1];
const taskErrors = test => test.runs.flatMap(run => run.tasks).filter(task => task.error).slice(0, 3)
  .map(task => el("p", el("code", task.name), el("small", ` ${gist(task.error).slice(0, 300)}`)));
const codeLine = line => {
  const [, place, source] = /^(.*?:\d+): (.*)/s.exec(line) ?? [line, "", line];
  return el("div.source", el("small", place), el("code", source));
};
const testRow = (test, place = {}) => el("a.row", to({test: test.name, ...place}), chip(test.outcome),
  el("code", test.name), el("small", test.runs.length && count(test.runs.length, "run")));
const markView = (mark, isOpen) => el("details.entry.item", isOpen === true && {open: ""}, el("summary",
  chip(mark.kind, mark.kind === "mutant" ? `mutant: ${mark.name}` : mark.name),
  el("a", to({dag: mark.dag_id, task: mark.task_ids[0]}),
    [mark.dag_id, mark.task_ids.join(mark.edge ? " → " : ", ")].filter(Boolean).join(": ")),
  el("small", mark.cause.split("\n")[0])),
  el("small", [mark.file, mark.line].filter(Boolean).join(":")), part("Why", mark.cause), part("Fix", mark.fix));

function overview() {
  const failures = report.tests.filter(hasFailed), failing = failures.length + report.import_errors.length;
  const oninput = ({target}) => main.querySelectorAll(".row, .item").forEach(row =>
    row.hidden = !row.textContent.toLowerCase().includes(target.value.trim().toLowerCase()));
  return [el("input", {type: "search", placeholder: "Filter by DAG, test or error", "aria-label": "Filter", oninput}),
    failing && card("Failures", `${failing}`, report.import_errors.map(([file, error]) => el("details.entry.item",
      el("summary", chip("error", "does not import"), el("code", file), el("p.gist", gist(error))), el("pre", error))),
    failures.map(test => el("a.row.failure", to({test: test.name}), chip(test.outcome), el("code", test.name),
      el("p.gist", gist(test.message)), taskErrors(test), test.lines.slice(0, 1).map(codeLine)))),
    report.extras.map(extra => card(extra.title, extra.tally, extra.marks.map(markView),
      part("Not examined", extra.left_out.join(", ")))),
    card("Coverage", count(dags.size, "DAG"), report.dags.map(({dag_id, row: [, tasks, ways, cover, missing]}) =>
      el("a.row.cover", to({dag: dag_id}), el("b", dag_id), el("small", `tasks ${tasks}`,
        ways !== "0/0" && ` · branches ${ways}`), el("span.meter", el("i", {style: `width:${cover}`})), el("b", cover),
      missing && el("small.missing", `Missing: ${missing}`)))),
    card("Tests", `${report.tests.length}`, report.tests.map(test => testRow(test)))];
}

function dagView(dag) {
  const marks = marksOf(dag.dag_id), place = {dag: dag.dag_id};
  const testsOf = (isWanted, where) => report.tests.map(test => {
    const run = test.runs.findIndex(run => run.dag_id === dag.dag_id && run.shape?.file !== null && isWanted(run));
    return run >= 0 && testRow(test, {run, ...where});
  });
  const about = [`${dag.row[3]} covered`, dag.file, dag.schedule.replace(/^None$/, "no schedule")];
  const head = card(dag.dag_id, about.filter(Boolean).join(" · "), part("Not covered", dag.row[4]), marks.map(markView),
    part("Error", new Map(report.import_errors).get(dag.dag_id), "failed"));
  const drawn = graph(dag.tasks.map(task => ({...task, note: COVERED[task.state]})), place, marks, dag.untaken);
  const tests = testsOf(() => true).filter(Boolean);
  return workspace(head, drawn, card("Tests that run it", `${tests.length}`, tests), dag.tasks[0]?.id, id => {
    const task = dag.tasks.find(each => each.id === id);
    const ranIt = run => run.tasks.some(each => each.id === id && (each.ran || each.stubbed));
    return [el("h2", el("code", id), task && chip(task.state, COVERED[task.state])), el("small", task?.operator),
      marks.filter(mark => mark.task_ids.includes(id)).map(mark => markView(mark, true)),
      testsOf(ranIt).some(Boolean) && [el("h4", "Run by"), testsOf(ranIt, {task: id})]];
  });
}

function testView(test) {
  const byDag = [...Map.groupBy(test.runs.keys(), at => test.runs[at].dag_id).values()];
  const message = test.message && el("details.entry", !test.runs.length && {open: ""},
    el("summary", el("span.gist", gist(test.message))), el("pre", test.message));
  return [card([chip(test.outcome), el("code", test.name)], "", test.lines.map(codeLine), message),
    test.runs.length > 1 && el("div.grids", byDag.map(numbers => grid(test, numbers)))];
}

let shown = {}, overviewScroll = 0;

/** Draws only what the address has changed, so that zoom, folds and focus stay. */
function show() {
  const place = here(), test = report.tests.find(each => each.name === place.test), dag = dags.get(place.dag);
  const page = test ?? dag ?? report, isNew = page !== shown.page;
  const run = test?.runs[+place.run] ? +place.run : Math.max(0, test?.runs.findIndex(each => each.failed) ?? 0);
  if (isNew) {
    if (shown.page === report) overviewScroll = scrollY;
    main.replaceChildren(el("div", {tabindex: -1}, test ? testView(test) : !dag && overview()), el("div"));
    main.firstChild.focus({preventScroll: true});
    document.title = `${test?.name ?? dag?.dag_id ?? "Report"} · dagtest`;
  }
  if (isNew || run !== shown.run) {
    main.lastChild.replaceWith(test?.runs[run] ? runView(test, run) : dag && !test ? dagView(dag) : el("div"));
    for (const each of main.querySelectorAll("[data-run]")) each.ariaCurrent = each.dataset.run === `${run}`;
    main.querySelector(".column[aria-current=true]")?.scrollIntoView({block: "nearest", inline: "nearest"});
  }
  if (isNew) scrollTo(0, page === report ? overviewScroll : 0);
  shown = {page, run};
  main.lastChild.select?.(place);
}

document.querySelector("header").append(el("h1", el("a", to({}), "dagtest report")),
  el("span", report.outcomes.map(([outcome, number]) => chip(outcome, `${number} ${outcome}`))),
  el("small", `${count(dags.size, "DAG")} · ${report.total[3]} covered · Airflow ${report.airflow}`));
history.scrollRestoration = "manual";
addEventListener("hashchange", show);
show();
