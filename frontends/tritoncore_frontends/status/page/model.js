// One model: its versions side by side, its tensors, and what limits it.

import { modelPath, read } from "./api.js";
import { charts, seriesClass } from "./charts.js";
import { card, drawer, html, setText, statePill, table, tableRow } from "./dom.js";
import { count, duration, percent, problemOf, stateOf } from "./format.js";
import { ensembleGraph } from "./graph.js";
import { KEPT_SECS, measures, quantile } from "./history.js";
import { snippets, trial } from "./trial.js";

const VERSION_COLUMNS = [
  ["Version"],
  ["State"],
  ["Runs on", "wide"],
  ["Traffic", "number"],
  ["Requests", "number medium"],
  ["Errors", "number"],
  ["Mean", "number"],
  ["95% within", "number wide"],
  ["99% within", "number wide"],
];
const TENSOR_COLUMNS = [["Name", "name mono"], ["Kind"], ["Type", "mono"], ["Shape", "mono"]];

export function modelView(history, name) {
  const [graphs, subtitle] = [charts(), html("span", { class: "faint" })];
  const [problems, body, details] = [
    html("div", { class: "stack" }),
    html("tbody"),
    html("div", { class: "stack" }),
  ];
  const drawProblems = drawer(problems, (texts) =>
    texts.map((text) => html("p", { class: "problem" }, text)),
  );
  const drawVersions = drawer(body, (rows) => rows.map(versionRow));
  const period = html("span", { class: "faint" });
  const head = html("div", { class: "head" }, html("h2", {}, "Versions"), period);
  const versions = html(
    "section",
    { class: "card", "aria-label": "Versions" },
    head,
    table(VERSION_COLUMNS, body),
  );
  const back = html("a", { href: "#/" }, "← All models");
  const title = html("div", { class: "title" }, html("h1", { tabindex: -1 }, name), subtitle);
  const refreshDetails = detailsOf(history, name, details);

  function update() {
    const rows = history.status.models.filter((row) => row.name === name);
    const serving = rows.filter((row) => row.counts);
    const texts = rows.length
      ? rows.filter(problemOf).map(problemText)
      : ["The server has no model of this name."];
    drawProblems(texts);
    problems.hidden = !texts.length;
    versions.hidden = !rows.length;
    graphs.node.hidden = details.hidden = !serving.length;
    setText(subtitle, serving[0]?.backend ?? "");
    graphs.update(
      serving.map((row) => history.steps(row)),
      history.status.time,
    );

    // Until requests have been seen from here, the counts since the load say more.
    const recent = serving.map((row) => history.recent(row, KEPT_SECS));
    const isLive = recent.some((step) => step.requests + step.failures);
    const secs = Math.round(Math.max(...recent.map((step) => step.secs)));
    setText(period, isLive ? `last ${secs} s` : serving.length ? "since loading" : "");
    drawVersions(
      rows.map((row) => {
        const index = serving.indexOf(row);
        return { ...figures(row, isLive ? recent[index] : row.counts), index };
      }),
    );
    if (serving.length) refreshDetails(serving);
  }
  return {
    title: name,
    nodes: [html("div", {}, back, title), problems, graphs.node, versions, details],
    update,
  };
}

const problemText = (row) => (row.version ? `Version ${row.version}: ` : "") + row.reason;

function figures(row, step) {
  const within = (share) =>
    quantile(step, share) === Infinity ? "longer" : duration(quantile(step, share));
  const cells = step && [
    count(step.requests + step.failures),
    percent(measures.errors(step)),
    duration(measures.latency(step)),
    within(0.95),
    within(0.99),
  ];
  const traffic = percent(row.share ?? (step ? Number(row.is_default) : NaN));
  return {
    version: row.version ?? "–",
    state: stateOf(row),
    cells: [row.devices?.join(", ") || "–", traffic, ...(cells ?? Array(5).fill("–"))],
    fails: step?.failures > 0,
  };
}

function versionRow({ version, state, cells, fails, index }) {
  const swatch = index >= 0 && html("span", { class: `swatch ${seriesClass(index)}` });
  const row = tableRow(VERSION_COLUMNS, [[swatch, version], statePill(state), ...cells]);
  row.children[5].classList.toggle("bad", fails);
  return row;
}

/** Returns a function that keeps `node` up to date. What was typed stays while the tensors do. */
function detailsOf(history, name, node) {
  const path = modelPath(name);
  const [left, tensors, code, findings] = [
    html("div"),
    html("tbody"),
    html("div"),
    html("div", { class: "findings" }),
  ];
  const [graph, failure] = [ensembleGraph(history), html("p", { class: "problem", hidden: true })];
  const drawTrial = drawer(left, (about) => trial(name, about));
  const drawCode = drawer(code, snippets);
  const drawTensors = drawer(tensors, ({ inputs, outputs }) => [
    ...inputs.map((each) => tensorRow(each, "Input")),
    ...outputs.map((each) => tensorRow(each, "Output")),
  ]);
  const drawFindings = drawer(findings, (lists) => lists.flatMap(sentences));
  const columns = html(
    "div",
    { class: "columns", hidden: true },
    html("div", { class: "stack" }, left, card("Tensors", table(TENSOR_COLUMNS, tensors))),
    html("div", { class: "stack" }, code, card("Where the time goes", findings)),
  );
  node.append(failure, graph.node, columns);

  let isBusy = false;
  return async (serving) => {
    if (isBusy) return;
    isBusy = true;
    try {
      const query = new URLSearchParams({ url: new URL(".", location.href).href });
      const about = await read(`${path}/sample?${query}`);
      drawTrial({ ...about.sample, versions: serving.map((row) => row.version) });
      drawCode(about.sample);
      drawTensors(about);
      columns.hidden = false;
      graph.update(about);
      const answers = await Promise.all(
        serving.slice(-4).map((row) => read(`${modelPath(name, row.version)}/explain`)),
      );
      drawFindings(answers.map(({ models }) => models.find((each) => each.name === name).findings));
      failure.hidden = true;
    } catch (error) {
      setText(failure, error.message);
      failure.hidden = !error.status;
    } finally {
      isBusy = false;
    }
  };
}

const tensorRow = ({ name, datatype, shape }, kind) =>
  tableRow(TENSOR_COLUMNS, [name, kind, datatype, `[${shape.join(", ")}]`]);

/** Config lines are indented further than sentences. */
const sentences = ([title, ...lines]) => [
  html("h3", {}, title),
  ...lines.map((line) => html(line.startsWith("    ") ? "pre" : "p", {}, withCode(line.trim()))),
];

const withCode = (line) =>
  line.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));
