// An ensemble's steps, drawn from left to right in the order in which they can run.

import { card, drawer, html, modelLink, setText, svg } from "./dom.js";
import { duration } from "./format.js";
import { KEPT_SECS, measures, sum } from "./history.js";

const [WIDTH, HEIGHT, COLUMN, ROW, MARGIN] = [156, 50, 204, 70, 4];
const MOST_LETTERS = 19;

export function ensembleGraph(history) {
  const picture = html("div", { class: "scroll" });
  const node = card("Steps", picture);
  node.hidden = true;
  let [boxes, isPlaced] = [[], false];
  const draw = drawer(picture, (wiring) => {
    boxes = layOut(wiring);
    return drawing(boxes);
  });

  function update({ inputs, outputs, steps }) {
    node.hidden = !steps.length;
    if (node.hidden) return;
    draw({ inputs, outputs, steps });
    const models = boxes.filter((box) => box.step);
    const times = models.map(({ step }) => meanSecs(history, step));
    const slowest =
      models.length > 1 ? times.indexOf(Math.max(...times.filter(Number.isFinite))) : -1;
    models.forEach((box, index) => {
      const time = Number.isFinite(times[index]) ? duration(times[index]) : "no requests yet";
      setText(box.note, index === slowest ? `slowest · ${time}` : time);
      box.node.classList.toggle("slowest", index === slowest);
    });
    // On a narrow screen it begins at the step that matters.
    if (slowest >= 0 && !isPlaced)
      picture.scrollLeft = models[slowest].x + (WIDTH - picture.clientWidth) / 2;
    isPlaced ||= slowest >= 0;
  }
  return { node, update };
}

function meanSecs(history, { model, version }) {
  const rows = history.status.models.filter(
    (row) => row.counts && row.name === model && (!version || row.version === version),
  );
  const recent = measures.latency(sum(rows.map((row) => history.recent(row, KEPT_SECS))));
  return recent || measures.latency(sum(rows.map((row) => row.counts)));
}

function layOut({ inputs, outputs, steps }) {
  const boxes = [
    ...inputs.map(({ name }) => ({ label: name, reads: [], writes: [name] })),
    ...steps.map((step) => ({ label: step.model, reads: step.reads, writes: step.writes, step })),
    ...outputs.map(({ name }) => ({ label: name, reads: [name], writes: [] })),
  ];
  const writers = new Map(boxes.flatMap((box) => box.writes.map((name) => [name, box])));
  for (const box of boxes)
    box.sources = new Set(box.reads.map((n) => writers.get(n)).filter(Boolean));
  const columnOf = (box) => (box.column ??= 1 + Math.max(-1, ...[...box.sources].map(columnOf)));
  const last = Math.max(...boxes.map(columnOf));
  const columns = Array.from({ length: last + 1 }, () => []);
  for (const box of boxes) {
    if (!box.step && !box.writes.length) box.column = last;
    columns[box.column].push(box);
  }
  const tallest = Math.max(...columns.map((column) => column.length));
  for (const column of columns) {
    column.forEach((box, row) => {
      box.x = MARGIN + box.column * COLUMN;
      box.y = MARGIN + (row + (tallest - column.length) / 2) * ROW;
    });
  }
  return boxes;
}

function drawing(boxes) {
  const width = Math.max(...boxes.map((box) => box.x)) + WIDTH + MARGIN;
  const bottom = Math.max(...boxes.map((box) => box.y)) + HEIGHT + MARGIN;
  const links = boxes.flatMap((box) => [...box.sources].map((source) => [source, box]));
  // A link that skips a column passes below the boxes, so as not to seem to enter them.
  let lane = bottom;
  const edges = links.map(([from, to]) =>
    edge(from, to, to.column - from.column > 1 && (lane += 8)),
  );
  const size = {
    width,
    height: lane + MARGIN,
    role: "group",
    "aria-label": "The ensemble's steps",
  };
  return svg("svg", { class: "graph", ...size }, edges, boxes.map(drawBox));
}

function edge(from, to, lane) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x - 2, to.y + HEIGHT / 2];
  const gap = COLUMN - WIDTH - 8;
  const bend = (x, start, end) =>
    `C${x + gap / 2},${start} ${x + gap / 2},${end} ${x + gap},${end}`;
  const way = lane
    ? `${bend(x1, y1, lane)}H${x2 - gap - 6}${bend(x2 - gap - 6, lane, y2)}`
    : bend(x1, y1, y2);
  const tensors = to.reads.filter((name) => from.writes.includes(name)).join(", ");
  return svg(
    "path",
    { class: "edge", d: `M${x1},${y1}${way}H${x2}m-5,-4l5,4l-5,4` },
    svg("title", {}, tensors),
  );
}

function drawBox(box) {
  const { x, y, label, step } = box;
  const letters = [...label];
  const short =
    letters.length > MOST_LETTERS ? `${letters.slice(0, MOST_LETTERS - 1).join("")}…` : label;
  const middle = x + WIDTH / 2;
  const parts = [svg("title", {}, label)];
  if (!step) {
    parts.push(svg("rect", { x, y: y + 10, width: WIDTH, height: HEIGHT - 20, rx: 15 }));
    return svg("g", { class: "port" }, parts, svg("text", { x: middle, y: y + 29 }, short));
  }
  parts.push(svg("rect", { x, y, width: WIDTH, height: HEIGHT, rx: 9 }));
  box.note = svg("text", { class: "note", x: middle, y: y + 39 });
  box.node = svg(
    "a",
    { href: modelLink(label) },
    parts,
    svg("text", { x: middle, y: y + 22 }, short),
    box.note,
  );
  return box.node;
}
