// The first view: the whole server, and the list of models.

import { charts } from "./charts.js";
import { drawer, html, modelLink, setState, setText, statePill, table, tableRow } from "./dom.js";
import { count, duration, gibibytes, percent, plural, problemOf, stateOf } from "./format.js";
import { measures } from "./history.js";

const PAGE_ROWS = 100;
const RECENT_SECS = 10;
const COLUMNS = [
  ["Model", "name"],
  ["Version", "medium"],
  ["State"],
  ["Backend", "wide"],
  ["Runs on", "wide"],
  ["Requests/s", "number"],
  ["Latency", "number"],
  ["Errors", "number medium"],
  ["Pending", "number wide"],
];

export function overview(history) {
  const [graphs, summary] = [charts(), html("span", { class: "faint" })];
  const devices = html("section", { class: "card devices", "aria-label": "Devices" });
  const drawDevices = drawer(devices, (list) => list.flatMap(meters));
  const list = modelList(history);
  const title = html("div", { class: "title" }, html("h1", { tabindex: -1 }, "Overview"), summary);

  function update() {
    const { models, time } = history.status;
    const named = (rows) => new Set(rows.map((row) => row.name)).size;
    const troubled = named(models.filter(problemOf));
    setText(
      summary,
      plural(named(models), "model") + (troubled ? `, ${troubled} with a problem` : ""),
    );
    graphs.update([history.totals], time);
    drawDevices(history.status.devices);
    devices.hidden = !history.status.devices.length;
    list.update();
  }
  return { title: "Overview", nodes: [title, graphs.node, devices, list.node], update };
}

function meters({ name, model, busy, memory_used: used, memory_total: total }) {
  const memory = `${gibibytes(used)} of ${gibibytes(total)} GiB`;
  return [
    busy !== undefined && meter(model ? `${name}, ${model}` : name, busy, percent(busy)),
    total && meter(name === "CPU" ? "Memory" : `${name} memory`, used / total, memory),
  ];
}

function meter(label, share, text) {
  const fill = html("div");
  fill.style.width = `${100 * share}%`;
  const head = html("div", { class: "head" }, html("span", { class: "faint" }, label), text);
  return html("div", {}, head, html("div", { class: "bar" }, fill));
}

function modelList(history) {
  let [limit, rows] = [PAGE_ROWS, new Map()];
  const [body, note] = [html("tbody"), html("span", { class: "faint" })];
  const filter = html("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter models",
    oninput: update,
  });
  const more = html("button", { onclick: () => ((limit += PAGE_ROWS), update()) }, "Show more");
  const footer = html("div", { class: "head" }, note, more);
  const head = html("div", { class: "head" }, html("h2", {}, "Models"), filter);

  function update() {
    const words = filter.value.trim().toLowerCase();
    const matching = history.status.models
      .filter((row) =>
        `${row.name} ${row.backend ?? ""} ${stateOf(row)[0]}`.toLowerCase().includes(words),
      )
      .sort((a, b) => !problemOf(a) - !problemOf(b));
    const shown = new Map();
    for (const model of matching.slice(0, limit)) {
      const key = JSON.stringify([model.namespace, model.name, model.version]);
      shown.set(key, rows.get(key) ?? modelRow(model.name));
      shown.get(key).update(model, history.recent(model, RECENT_SECS));
    }
    // Rows that stay are not moved, as that would take the keyboard's focus from them.
    for (const [key, row] of rows) if (!shown.has(key)) row.node.remove();
    [...shown.values()].forEach(({ node }, index) => {
      if (body.children[index] !== node) body.insertBefore(node, body.children[index] ?? null);
    });
    rows = shown;
    more.hidden = matching.length <= limit;
    footer.hidden = more.hidden && matching.length > 0;
    const nothing = words ? "No model matches." : "The repository has no models yet.";
    setText(note, matching.length ? `${count(shown.size)} of ${count(matching.length)}` : nothing);
  }
  return { node: html("section", { class: "card" }, head, table(COLUMNS, body), footer), update };
}

function modelRow(name) {
  const [state, reason] = [statePill(["", ""]), html("span", { class: "reason" })];
  const link = html("a", { href: modelLink(name) }, name);
  const suffix = html("span", { class: "narrow faint" });
  const node = tableRow(COLUMNS, [[link, suffix, reason], "", state]);
  const [, version, , ...cells] = node.children;

  function update(model, recent) {
    setState(state, stateOf(model));
    // The model's own view has the whole text, with the path to its folder.
    setText(
      reason,
      problemOf(model)
        .slice(0, 500)
        .replace(/^\/\S*\/(?=[^/\s]+:\d)/, ""),
    );
    setText(suffix, model.version ? ` v${model.version}` : "");
    const share = model.share === undefined ? "" : ` · ${percent(model.share)}`;
    setText(version, (model.version ?? "–") + share);
    const texts = [
      model.backend ?? "–",
      model.devices?.join(", ") || "–",
      count(measures.rate(recent)),
      duration(measures.latency(recent)),
      percent(measures.errors(recent)),
      count(model.counts?.pending),
    ];
    texts.forEach((text, index) => setText(cells[index], text));
    cells[4].classList.toggle("bad", recent.failures > 0);
  }
  return { node, update };
}
