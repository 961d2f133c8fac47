// The small parts that every view is made of.

/** `el("a.chip", {href}, "text", [more])` makes an element. A string is always text, and what is falsy is left out. */
function el(name, ...parts) {
  const [tag, ...classes] = name.split("."), space = tag.startsWith("svg:") ? "2000/svg" : "1999/xhtml";
  const node = document.createElementNS(`http://www.w3.org/${space}`, tag.replace("svg:", ""));
  node.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat(Infinity).filter(Boolean)) {
    if (part.constructor !== Object) node.append(part);
    else for (const key in part) key.startsWith("on") ? node[key] = part[key] : node.setAttribute(key, part[key]);
  }
  return node;
}

// All that is open is in the address: a DAG, or a test and one of its runs, then a task and one of its instances.
const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const to = place => ({href: `#${new URLSearchParams(Object.entries(place).filter(([, at]) => at !== undefined))}`});
const go = place => { location.hash = to(place).href; };

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const words = state => state?.replaceAll("_", " ") ?? "no state";
const chip = (state, text) => el(`span.chip.${state ?? ""}`, text ?? words(state));
const part = (title, text, kind = "") => text && [el("h4", title), el(`pre.${kind}`, text)];
const fields = pairs => pairs.length && el("dl", pairs.map(([name, text]) => [el("dt", name), el("dd", text)]));
const card = (title, note, ...body) => el("section.card", el("h2", title, el("small", note)), body);
const moment = time => time.replace("T", " ").replace(/\.\d+/, "").replace("+00:00", "");
const seconds = (start, end) => (new Date(end) - new Date(start)) / 1000;
const WORST_FIRST = ["failed", "missed", "upstream_failed", "running", "stubbed", "success", "ran", "skipped"];
const worst = states => WORST_FIRST.find(state => states.includes(state)) ?? states[0];

function duration(length) {
  const units = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1], ["ms", 0.001]];
  const [unit, size] = units.find(([, size]) => length >= size * 0.999) ?? units.at(-1);
  return `${Number((length / size).toFixed(1))} ${unit}`;
}
