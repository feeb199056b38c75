// Requests to the server. Paths are relative, so the page also works below a prefix.

const STORED = "tritoncore keys";
const dialog = document.querySelector("dialog");
const keys = JSON.parse(sessionStorage.getItem(STORED) ?? "{}");
const declined = new Set();
let asking = null;

export const serverUrl = new URL(".", location.href).href.slice(0, -1);

export const modelPath = (name, version) =>
  `/v2/models/${encodeURIComponent(name.toWellFormed())}${version ? `/versions/${version}` : ""}`;

/** The next refusal asks again for a key that the reader did not give. */
export const askAgain = () => declined.clear();

/** Like `fetch`, but asks for any key that the server wants, and tries again. */
export async function request(path, options = {}) {
  for (;;) {
    const sent = { ...keys };
    const headers = { ...options.headers, ...sent };
    const response = await fetch(serverUrl + path, { ...options, headers, cache: "no-store" });
    const header = await wantedHeader(response);
    if (!header || declined.has(header)) return response;
    if (keys[header] === sent[header]) {
      await (asking ??= askForKey(header).finally(() => (asking = null)));
    }
  }
}

export async function read(path) {
  const response = await request(path);
  if (response.ok) return response.json();
  throw Object.assign(new Error(await errorText(response)), { status: response.status });
}

export async function errorText(response) {
  const text = await response.text();
  try {
    return String(JSON.parse(text.replace(/^data: /, "")).error ?? text);
  } catch {
    return text || `${response.status} ${response.statusText}`;
  }
}

async function wantedHeader(response) {
  if (response.status === 401) return "authorization";
  if (response.status !== 403) return null;
  return /expecting header '([\w.-]+)'/.exec(await response.clone().text())?.[1];
}

async function askForKey(header) {
  const isBearer = header === "authorization";
  const [input, note] = [dialog.querySelector("input"), dialog.querySelector("p")];
  dialog.querySelector("label").textContent = isBearer ? "API key" : `Key for the header ${header}`;
  note.textContent = header in keys ? "That key was refused." : "It is kept until this tab closes.";
  note.className = header in keys ? "bad" : "faint";
  input.value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue) {
    keys[header] = (isBearer ? "Bearer " : "") + input.value.trim().replace(/^Bearer /i, "");
    sessionStorage.setItem(STORED, JSON.stringify(keys));
  } else {
    declined.add(header);
  }
  input.value = "";
}
