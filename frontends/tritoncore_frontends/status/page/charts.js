// The four live charts.

import { html, setText, svg } from "./dom.js";
import { count, duration } from "./format.js";
import { measures, sum } from "./history.js";

const CHARTS = [
  ["Requests a second", measures.rate, count],
  ["Mean latency", measures.latency, duration],
  ["Time in the queue", measures.queue, duration],
  ["Batch size", measures.batch, count],
];
const SHORTEST_SECS = 20;
const HEADLINE_SECS = 5;

export const seriesClass = (index) => `series-${index % 4}`;

/** `update` takes a list of steps for each line, and the server's time. */
export function charts() {
  const tiles = CHARTS.map((chart) => tile(...chart));
  return {
    node: html(
      "div",
      { class: "tiles" },
      tiles.map((each) => each.node),
    ),
    update: (series, now) => tiles.forEach((each) => each.update(series, now)),
  };
}

function tile(title, measure, format) {
  const plot = svg("svg", {
    viewBox: "0 0 100 100",
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  });
  const [value, span, peak] = [html("strong"), html("span"), html("span")];
  const parts = [html("figcaption", {}, title), value, plot, html("small", {}, span, peak)];

  function update(series, now) {
    const all = series.flat();
    const secs = all.reduce((most, step) => Math.max(most, now - step.time), SHORTEST_SECS);
    const top = all.reduce((most, step) => Math.max(most, measure(step) || 0), 0);
    const place = (step) => [
      100 - (100 * (now - step.time)) / secs,
      100 - (92 * measure(step)) / (top || 1),
    ];
    plot.replaceChildren(...series.map((steps, index) => line(steps.map(place), index)));

    const recent = series.map((steps) => sum(steps.filter((s) => s.time > now - HEADLINE_SECS)));
    const longest = Math.max(0, ...recent.map((each) => each.secs));
    setText(value, format(measure({ ...sum(recent), secs: longest })));
    setText(span, `last ${Math.round(secs)} s`);
    setText(peak, top ? `peak ${format(top)}` : "");
  }
  return { node: html("figure", { class: "card tile" }, parts), update };
}

/** A time without requests has no latency, so the line breaks there. */
function line(points, index) {
  const runs = [[]];
  for (const point of points) {
    if (Number.isFinite(point[1])) runs.at(-1).push(point);
    else runs.push([]);
  }
  const drawn = runs.filter((run) => run.length);
  const stroke = drawn.map((run) => `M${run.join("L")}h0`).join("");
  const area = drawn.map((run) => `M${run[0][0]},100L${run.join("L")}V100Z`).join("");
  const paths = [
    svg("path", { class: "area", d: area }),
    svg("path", { class: "line", d: stroke }),
  ];
  return svg("g", { class: seriesClass(index) }, paths);
}
