// The server gives counts that only grow. This keeps what each look added to them.

export const KEPT_SECS = 120;
const COUNTS = ["requests", "failures", "request_ns", "queue_ns", "batches", "rows"];

const keyOf = (row) => JSON.stringify([row.namespace, row.name, row.version]);

export function sum(steps) {
  const total = { secs: 0, pending: 0, latency: {} };
  for (const name of COUNTS) total[name] = 0;
  for (const step of steps) {
    for (const name of COUNTS) total[name] += step[name];
    for (const bound in step.latency) {
      total.latency[bound] = (total.latency[bound] ?? 0) + step.latency[bound];
    }
    total.secs += step.secs;
    total.pending += step.pending;
  }
  return total;
}

export const measures = {
  rate: (step) => (step.requests + step.failures) / step.secs,
  latency: (step) => step.request_ns / step.requests / 1e9,
  queue: (step) => step.queue_ns / step.requests / 1e9,
  batch: (step) => step.rows / step.batches,
  errors: (step) => step.failures / (step.requests + step.failures),
};

/** The upper bound of the bucket that holds this quantile. */
export function quantile(step, share) {
  const buckets = Object.entries(step.latency).map(([bound, count]) => [Number(bound), count]);
  let left = share * buckets.reduce((total, [, count]) => total + count, 0);
  return buckets.sort(([a], [b]) => a - b).find(([, count]) => (left -= count) <= 0)?.[0] ?? NaN;
}

function difference(now, before) {
  // A version that was unloaded meanwhile counts from zero again.
  const old = before && COUNTS.every((name) => now[name] >= before[name]) ? before : null;
  const step = { pending: now.pending, latency: {} };
  for (const name of COUNTS) step[name] = now[name] - (old?.[name] ?? 0);
  for (const bound in now.latency) {
    const count = now.latency[bound] - (old?.latency[bound] ?? 0);
    if (count > 0) step.latency[bound] = count;
  }
  return step;
}

export class History {
  status = null;
  /** The steps of all models together. */
  totals = [];
  #versions = new Map();

  add(status) {
    const [time, secs] = [status.time, status.time - (this.status?.time ?? NaN)];
    const follows = secs > 0 && secs < KEPT_SECS;
    const keep = (steps, step) =>
      follows ? [...steps, { ...step, time, secs }].filter((s) => s.time > time - KEPT_SECS) : [];
    const [versions, added] = [new Map(), []];
    for (const row of status.models.filter((each) => each.counts)) {
      const old = this.#versions.get(keyOf(row));
      added.push(difference(row.counts, old?.counts));
      versions.set(keyOf(row), { counts: row.counts, steps: keep(old?.steps ?? [], added.at(-1)) });
    }
    this.totals = keep(this.totals, sum(added));
    this.#versions = versions;
    this.status = status;
  }

  steps(row) {
    return this.#versions.get(keyOf(row))?.steps ?? [];
  }

  recent(row, secs) {
    return sum(this.steps(row).filter((step) => step.time > this.status.time - secs));
  }
}
