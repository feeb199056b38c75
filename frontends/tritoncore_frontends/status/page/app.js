// Watches the server, and shows the view that the address names.

import { askAgain, read } from "./api.js";
import { html, setState, setText } from "./dom.js";
import { History } from "./history.js";
import { modelView } from "./model.js";
import { overview } from "./overview.js";

const [main, health] = [document.querySelector("main"), document.querySelector("#health")];
const history = new History();
let [view, home, isFirstView] = [null, null, true];

function chosenModel() {
  const name = /^#\/models\/(.+)/.exec(location.hash)?.[1];
  try {
    return name && decodeURIComponent(name);
  } catch {
    return name;
  }
}

function navigate() {
  if (!history.status) return;
  const name = chosenModel();
  view = name ? modelView(history, name) : (home ??= overview(history));
  document.title = `${view.title} · tritoncore`;
  main.replaceChildren(...view.nodes);
  view.update();
  if (!isFirstView) main.querySelector("h1").focus();
  isFirstView = false;
}

async function look() {
  let status;
  try {
    status = await read("/v2/status");
  } catch (error) {
    const isRefused = [401, 403].includes(error.status);
    setState(health, [isRefused ? "Needs a key" : "No connection", "bad"]);
    main.classList.add("stale");
    if (isRefused && !main.querySelector("#unlock")) {
      const button = html(
        "button",
        { id: "unlock", class: "primary", onclick: askAgain },
        "Enter a key",
      );
      main.replaceChildren(
        html("section", { class: "card" }, html("p", {}, error.message), html("div", {}, button)),
      );
      view = null;
    }
    return;
  }
  history.add(status);
  main.classList.remove("stale");
  setState(health, status.ready ? ["Ready", "good"] : ["Not ready", "warn"]);
  setText(document.querySelector("#version"), status.version);
  if (view) view.update();
  else navigate();
}

addEventListener("hashchange", navigate);
for (;;) {
  if (!document.hidden) await look().catch(reportError);
  // The server counts for each model, so a server with many is asked less often.
  const secs = Math.min(1 + (history.status?.models.length ?? 0) / 500, 10);
  await new Promise((resolve) => setTimeout(resolve, secs * 1000));
}
