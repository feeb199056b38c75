// Elements are only ever built here, from nodes and strings, so a server's text stays text.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value !== undefined)
      node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Leaves unchanged text alone, and with it the reader's selection. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Returns a function that redraws `node` only when its data has changed. */
export function drawer(node, draw) {
  let drawn;
  return (data) => {
    const key = JSON.stringify(data);
    if (key !== drawn) node.replaceChildren(...[draw(data)].flat().filter(Boolean));
    drawn = key;
  };
}

export const card = (title, ...children) =>
  html("section", { class: "card", "aria-label": title }, html("h2", {}, title), ...children);

/** Each column is [heading, class]. */
export function table(columns, body) {
  const headings = columns.map(([text, kind]) => html("th", { scope: "col", class: kind }, text));
  const whole = html("table", {}, html("thead", {}, html("tr", {}, headings)), body);
  return html("div", { class: "scroll" }, whole);
}

export const tableRow = (columns, cells = []) =>
  html(
    "tr",
    {},
    columns.map(([, kind], index) => html("td", { class: kind }, cells[index] ?? "")),
  );

export function setState(node, [text, tone]) {
  setText(node, text);
  node.dataset.tone = tone;
  return node;
}

export const statePill = (state) => setState(html("span", { class: "state" }), state);

export const modelLink = (name) => `#/models/${encodeURIComponent(name.toWellFormed())}`;
