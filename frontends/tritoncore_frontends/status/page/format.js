// Numbers and states, in words. NaN stands for "nothing was measured".

const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export function count(value) {
  if (!Number.isFinite(value)) return "–";
  return value >= 100 ? whole.format(value) : digits.format(Math.round(value * 10) / 10);
}

export function duration(secs) {
  if (!Number.isFinite(secs)) return "–";
  if (secs >= 0.9995) return `${digits.format(secs)} s`;
  return secs >= 0.0009995 ? `${digits.format(secs * 1e3)} ms` : `${count(secs * 1e6)} µs`;
}

export function percent(share) {
  if (!Number.isFinite(share)) return "–";
  return share > 0 && share < 0.001 ? "< 0.1%" : `${count(share * 100)}%`;
}

export const gibibytes = (bytes) => count(bytes / 2 ** 30);

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const problemOf = (row) => (row.reason === "unloaded" ? "" : (row.reason ?? ""));

/** [text, tone] */
export function stateOf(row) {
  if (row.state === "READY") return row.reason ? ["Reload failed", "warn"] : ["Ready", "good"];
  if (row.state === "LOADING") return ["Loading", "warn"];
  if (row.state === "UNLOADING") return ["Unloading", "warn"];
  return problemOf(row) ? ["Unavailable", "bad"] : ["Not loaded", "none"];
}
