// Sending a request: from a form, or with code to copy.

import { askAgain, errorText, modelPath, request } from "./api.js";
import { card, html, setText } from "./dom.js";
import { count, duration, plural } from "./format.js";

const MOST_SHOWN_VALUES = 200;
const MOST_SHOWN_LETTERS = 20_000;
const MOST_FILLED_VALUES = 1 << 24;

export function snippets({ curl, python }) {
  const code = html("pre", { tabindex: 0 });
  const choose = (chosen) => {
    tabs.forEach((tab) => tab.setAttribute("aria-pressed", tab === chosen));
    code.textContent = chosen.value;
    copy.textContent = "Copy";
  };
  const tabs = Object.entries({ curl, Python: python }).map(([label, value]) =>
    html("button", { class: "small", value, onclick: (event) => choose(event.target) }, label),
  );
  const copy = html("button", {
    class: "small",
    onclick: async () => {
      getSelection().selectAllChildren(code);
      // Only a secure origin has a clipboard. Elsewhere the text is left selected.
      await navigator.clipboard?.writeText(code.textContent);
      copy.textContent = navigator.clipboard ? "Copied" : "Selected";
    },
  });
  choose(tabs[0]);
  const head = html("div", { class: "head" }, html("h2", {}, "Call it"), tabs, copy);
  return html("section", { class: "card", "aria-label": "Call it" }, head, code);
}

export function trial(name, { inputs, parameters, streams, takes_file: takesFile, versions }) {
  const fields = inputs.map(inputField);
  const settings = html("input", {
    class: "mono",
    value: JSON.stringify(parameters),
    spellcheck: "false",
  });
  const file = takesFile && html("input", { type: "file" });
  const version = html(
    "select",
    { "aria-label": "Version", hidden: versions.length < 2 },
    html("option", { value: "" }, "Any version"),
    versions.map((each) => html("option", { value: each }, `Version ${each}`)),
  );
  const [button, outcome] = [
    html("button", { class: "primary" }, "Send"),
    html("span", { role: "status" }),
  ];
  const answer = html("pre", { hidden: true, tabindex: 0, "aria-label": "Answer" });
  let sending = null;

  function body() {
    const given = parseJson("Parameters", settings.value || "{}");
    if (given?.constructor !== Object)
      throw new Error('Parameters: write an object, such as {"top_k": 5}');
    if (file && file.files.length) {
      const form = new FormData();
      for (const [key, value] of Object.entries(given)) form.append(key, value);
      form.append("file", file.files[0]);
      return form;
    }
    // Joined as text, since a JavaScript number would round a 64-bit integer.
    const tensors = fields.map((field) => field.json(streams));
    const members = streams ? tensors : [`"inputs":[${tensors}]`];
    if (Object.keys(given).length) members.push(`"parameters":${settings.value}`);
    return `{${members}}`;
  }

  function show(text) {
    const follows = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 4;
    answer.textContent = text;
    answer.hidden = !text;
    if (streams && follows) answer.scrollTop = answer.scrollHeight;
  }

  async function send(event) {
    event.preventDefault();
    if (sending) return sending.abort();
    const [started, { signal }] = [performance.now(), (sending = new AbortController())];
    const elapsed = () => duration((performance.now() - started) / 1000);
    addEventListener("hashchange", () => sending?.abort(), { signal });
    askAgain();
    show("");
    [button.textContent, outcome.textContent, outcome.className, answer.className] = [
      "Stop",
      "Waiting…",
      "faint",
      "",
    ];
    try {
      const path = `${modelPath(name, version.value)}/${streams ? "generate_stream" : "infer"}`;
      const response = await request(path, { method: "POST", body: body(), signal });
      if (!response.ok)
        throw Object.assign(new Error(await errorText(response)), { status: response.status });
      if (streams) {
        const events = await readEvents(response, show);
        setText(outcome, `${plural(events, "response")} in ${elapsed()}`);
      } else {
        const [text, took] = [await response.text(), elapsed()];
        const { shown, by } = describe(text);
        show(shown);
        setText(outcome, `Answered${by ? ` by version ${by}` : ""} in ${took}`);
      }
    } catch (error) {
      if (signal.aborted) return setText(outcome, "Stopped");
      setText(outcome, error.status ? `Failed with status ${error.status}` : "Failed");
      outcome.className = answer.className = "bad";
      show([answer.textContent, error.message].filter(Boolean).join("\n"));
    } finally {
      sending.abort();
      [sending, button.textContent] = [null, "Send"];
    }
  }

  const labelled = (text, control) =>
    html("label", { class: "field" }, html("span", { class: "faint" }, text), control);
  return card(
    "Try it",
    html(
      "form",
      { onsubmit: send },
      fields.map((field) => field.node),
      file && labelled("Or a file", file),
      labelled("Parameters", settings),
      html("div", { class: "actions" }, button, version, outcome),
    ),
    answer,
  );
}

function inputField({ name, datatype, shape, value }) {
  const size = (dims) => dims.reduce((a, b) => a * b, 1);
  const isText = datatype === "BYTES" && size(shape) === 1;
  const first = isText
    ? value
    : Array(size(shape) > 32 ? 1 : size(shape))
        .fill(JSON.stringify(value))
        .join(", ");
  const values = html(
    "textarea",
    { rows: 2, spellcheck: "false", "aria-label": `Values of ${name}` },
    first,
  );
  const dims = html("input", {
    class: "shape mono",
    value: shape.join(", "),
    "aria-label": `Shape of ${name}`,
  });
  const title = html(
    "span",
    {},
    html("code", {}, name),
    " ",
    html("span", { class: "faint" }, datatype),
  );
  const hint =
    size(shape) > 32 && html("small", { class: "faint" }, "One value fills the whole tensor.");

  function json(isFlat) {
    const sizes = (dims.value.match(/[^\s,x×[\]()]+/g) ?? []).map(Number);
    if (!sizes.every((each) => Number.isInteger(each) && each >= 0)) {
      throw new Error(`${name}: a shape is whole numbers, such as 1, 3`);
    }
    const typed = values.value.trim().replace(/,$/, "");
    let data = typed.startsWith("[") ? typed : `[${typed}]`;
    if (datatype === "BYTES" && size(sizes) === 1) {
      data = JSON.stringify([values.value]);
    } else if (
      parseJson(name, data.replace(/\bNaN\b|\bInfinity\b/g, "0")).length === 1 &&
      typed[0] !== "["
    ) {
      if (size(sizes) > MOST_FILLED_VALUES)
        throw new Error(`${name}: at most ${count(MOST_FILLED_VALUES)} values are filled in`);
      data = `[${Array(size(sizes)).fill(typed)}]`;
    }
    const quoted = JSON.stringify(name);
    return isFlat
      ? `${quoted}:${data}`
      : `{"name":${quoted},"datatype":"${datatype}","shape":[${sizes}],"data":${data}}`;
  }
  const head = html(
    "div",
    { class: "head" },
    title,
    html("span", { class: "faint" }, "Shape"),
    dims,
  );
  return { node: html("div", { class: "field" }, head, values, hint), json };
}

function parseJson(what, text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${what}: this is not JSON, with commas between values (${error.message})`);
  }
}

/** JSON that a browser cannot parse, such as a bare NaN, is shown as it came. */
function describe(text) {
  const exact = (_, value, token) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && token
      ? { digits: token.source }
      : value;
  try {
    const { outputs, model_version: by } = JSON.parse(text, exact);
    const blocks = outputs.map(({ name, datatype, shape, data }) => {
      const shown = data.slice(0, MOST_SHOWN_VALUES).map((each) => each.digits ?? String(each));
      const rest = data.length - shown.length;
      const values = shown.join(datatype === "BYTES" ? "\n" : ", ").slice(0, MOST_SHOWN_LETTERS);
      return `${name}  ${datatype} [${shape.join(", ")}]\n${values}${rest ? ` … and ${count(rest)} more` : ""}`;
    });
    return { shown: blocks.join("\n\n"), by };
  } catch {
    return { shown: text.slice(0, MOST_SHOWN_LETTERS) };
  }
}

/** Shows the latest events as they arrive, and returns how many there were. */
async function readEvents(response, show) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [unfinished, shown, events] = ["", "", 0];
  for (let piece; !(piece = await reader.read()).done;) {
    const parts = (unfinished + piece.value).split("\n\n");
    unfinished = parts.pop();
    for (const event of parts.map((part) => part.replace(/^data: /, ""))) {
      if (event.startsWith('{"error":')) {
        show(shown);
        throw new Error(JSON.parse(event).error);
      }
      const line = event.replace(/"model_name":"(?:[^"\\]|\\.)*","model_version":"\d+",?/, "");
      shown = `${shown}${line}\n`.slice(-MOST_SHOWN_LETTERS);
      events += 1;
    }
    show(shown);
  }
  return events;
}
