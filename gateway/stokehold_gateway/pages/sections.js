// Turns the overview into the page's sections. Every string enters the page as a text node, never as markup.

const TONES = {
  good: ["ready", "completed", "finished"],
  busy: ["starting", "draining", "running", "validating", "in_progress", "finalizing", "cancelling"],
  mixed: ["with failures"],
  bad: ["failed", "lost", "backoff", "expired", "no worker", "paused", "not registered"],
};

const whole = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 }).format;
const short = new Intl.NumberFormat(undefined, { notation: "compact", maximumFractionDigits: 1 }).format;
const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString(undefined, { timeStyle: "short" });

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${whole(Math.max(0, seconds) / size)} ${unit}`;
}

function el(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function pill(state, label = state.replace("_", " ")) {
  const tone = Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "";
  return el("span", `pill ${tone}`, label);
}

// `action` names one in actions.js, which is given `about`; or it is showMore.
function button(label, action, about) {
  const element = el("button", "", label);
  Object.assign(element.dataset, { action, about: JSON.stringify(about) });
  return element;
}

// Each column is [heading, the cell's content for a row, its class].
function table(rows, ifNone, columns) {
  if (!rows.length) return el("p", "faint", ifNone);
  const cell = (heading, content, kind) => {
    const td = el("td", kind, content ?? "");
    td.dataset.heading = heading; // on a narrow screen, each cell shows its own
    return td;
  };
  const head = el("tr", "", ...columns.map(([heading, , kind]) => el("th", kind, heading)));
  const body = rows.map((row) => el("tr", "", ...columns.map(([heading, read, kind]) => cell(heading, read(row), kind))));
  return el("table", "", el("thead", "", head), el("tbody", "", ...body));
}

// A table that shows only the first of its rows.
function cutTable(name, overview, ifNone, columns) {
  const [rows, more] = [overview[name], overview[`more_${name}`]];
  const sign = el("p", "more faint", `${whole(rows.length)} of ${whole(rows.length + more)}`, button("Show more", "showMore", name));
  return el("div", "", table(rows, ifNone, columns), more ? sign : "");
}

function chart(series, field, label) {
  const peak = Math.max(0, ...series.map((point) => point[field]));
  const [from, to] = [series.at(0)?.time, series.at(-1)?.time];
  const x = (point) => (100 * (point.time - from)) / (to - from || 1);
  const line = series.map((point) => `${x(point)},${99 - (96 * point[field]) / (peak || 1)}`).join(" ");
  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label };
  const times = series.length ? [clock(from), clock(to)] : ["no samples yet"];
  return el("figure", field,
    el("figcaption", "", el("b", "", label), `peak ${short(peak)}`),
    svg("svg", frame, svg("polygon", { points: `0,100 ${line} 100,100` }), svg("polyline", { points: line })),
    el("div", "axis faint", ...times.map((time) => el("span", "", time))));
}

function lastTrouble(death, isDown, now) {
  if (!death) return "";
  const event = death.at_start ? "Last failed start" : "Last death";
  const when = `${duration(now - death.time)} ago, ${clock(death.time)}`;
  return el("p", isDown ? "trouble" : "faint", `${event} (${when}): ${death.cause} · `, el("code", "", death.worker));
}

function unownedCard({ model, waiting }) {
  return el("article", "card",
    el("div", "title", el("h2", "", model), el("span", "faint"), pill("not registered")),
    el("dl", "", el("div", "", el("dt", "", "Waiting"), el("dd", "", whole(waiting)))),
    el("p", "trouble", "No worker will take these tasks. Add the model to the fleet file, or cancel them with ",
      el("code", "", "stokehold remove"), "."));
}

function modelCard(model, now) {
  const ready = model.workers.filter((worker) => worker.state === "ready").length;
  const state = model.workers[0]?.state ?? "no worker";
  const health = model.paused ? pill("paused")
    : ready ? pill("ready", `${ready} of ${model.workers.length} ready`)
    : pill(state, state === "paused" ? "worker paused" : state);
  const figures = {
    "Waiting": whole(model.waiting),
    "Running": whole(model.running),
    "Oldest": model.waiting ? duration(model.oldest_seconds) : "–",
    "Tokens/s": short(model.tokens_per_second),
    "Succeeded": short(model.totals.succeeded),
    "Failed": short(model.totals.failed),
    "Failed rows": short(model.totals.rows_failed),
  };
  const isDown = !model.workers.some((worker) => ["ready", "asleep"].includes(worker.state));
  return el("article", "card",
    el("div", "title", el("h2", "", model.name), el("span", "faint", model.source), health,
      model.paused ? button("Resume", "resume", { name: model.name }) : button("Pause", "pause", { name: model.name })),
    el("dl", "", ...Object.entries(figures).map(([name, value]) => el("div", "", el("dt", "", name), el("dd", "", value)))),
    el("div", "charts", chart(model.series, "waiting", "Backlog"), chart(model.series, "tokens_per_second", "Tokens/s")),
    model.engine?.backend_reason ? el("p", "faint", `Runs on sentence-transformers, as ${model.engine.backend_reason}.`) : "",
    lastTrouble(model.last_death, isDown, now));
}

// A row for each device of each worker, so that models which share a card stand together.
function placements(models) {
  const rows = models.flatMap((model) => model.workers).flatMap((worker) => {
    const devices = worker.gpus.length ? worker.gpus.map((gpu) => `GPU ${gpu}`) : ["CPU"];
    return devices.map((device) => ({ ...worker, device, host: worker.name.split("@").at(-1) }));
  });
  const order = (row) => `${row.host} ${row.device} ${row.state === "ready" ? 0 : 1}`;
  return rows.sort((a, b) => order(a).localeCompare(order(b), "en", { numeric: true }));
}

function machines(models) {
  const rows = placements(models);
  if (!rows.length) return el("p", "faint", "No worker is up.");
  return el("div", "", ...[...Map.groupBy(rows, (row) => row.host)].flatMap(([host, here]) => {
    const count = (chosen) => new Set(chosen.map((row) => row.name)).size;
    const ready = `${count(here.filter((row) => row.state === "ready"))} of ${count(here)} ready`;
    return [el("h3", "", host, " ", el("small", "", ready)), table(here, "", [
      ["Device", (row) => row.device],
      ["Model", (row) => row.model],
      ["State", (row) => pill(row.state)],
      ["Worker", (row) => el("div", "", el("code", "", row.name), el("div", "faint", row.detail ?? "")), "prose"],
      ["Restarts", (row) => whole(row.restarts), "number"],
    ])];
  }));
}

function progress(item) {
  if (!item.total) return "";
  return el("div", "bar", ...["ok", "failed"].map((part) => {
    const piece = el("span", part);
    piece.style.width = `${(100 * item[part]) / item.total}%`;
    return piece;
  }));
}

function workState({ state, failed, cause }) {
  const isMixed = failed && TONES.good.includes(state);
  return el("div", "", isMixed ? pill("with failures", `${state} with failures`) : pill(state), el("div", "faint", cause ?? ""));
}

function stopButton({ kind, id, name, open, state }) {
  if (!open || state === "cancelling") return "";
  return button("Cancel", kind === "run" ? "cancelRun" : "cancelBatch", { id, name });
}

export function sections(overview) {
  const { now, warnings, models, unowned_queues } = overview;
  const ago = (time) => `${duration(now - time)} ago`;
  const cards = [...models.map((model) => modelCard(model, now)), ...unowned_queues.map(unownedCard)];
  return {
    warnings: warnings.length ? el("div", "card trouble", ...warnings.map((warning) => el("p", "", warning))) : "",
    models: cards.length ? el("div", "models", ...cards) : el("p", "faint", "No model is registered."),
    backlogs: cutTable("backlogs", overview, "No job is waiting.", [
      ["Tenant", (backlog) => backlog.tenant],
      ["Model", (backlog) => backlog.model],
      ["Waiting", (backlog) => whole(backlog.waiting), "number"],
      ["Oldest", (backlog) => duration(backlog.oldest_seconds), "number"],
      ["", ({ tenant, model }) => button("Cancel", "cancelBacklog", { tenant, model }), "action"],
    ]),
    workers: machines(models),
    work: cutTable("work", overview, "None lately.", [
      ["Kind", (item) => item.kind],
      ["Name", (item) => el("code", "", item.name)],
      ["Model", (item) => item.model],
      ["Tenant", (item) => item.tenant],
      ["State", workState, "prose"],
      ["Progress", progress],
      ["Rows", (item) => whole(item.ok + item.failed) + (item.total ? ` of ${whole(item.total)}` : ""), "number"],
      ["Failed", (item) => whole(item.failed), "number"],
      ["Started", (item) => ago(item.started_at), "number"],
      ["", stopButton, "action"],
    ]),
    usage: cutTable("usage", overview, "None yet.", [
      ["Tenant", (used) => used.tenant],
      ["Model", (used) => used.model],
      ["Input", (used) => whole(used.prompt_tokens), "number"],
      ["Output", (used) => whole(used.completion_tokens), "number"],
    ]),
    failed: cutTable("failed", overview, "None.", [
      ["When", (job) => ago(job.failed_at)],
      ["Job", (job) => el("code", "", job.id), "id"],
      ["Model", (job) => job.model],
      ["Tenant", (job) => job.tenant],
      ["Kind", (job) => pill("failed", job.code.replace("_", " "))],
      ["Cause", (job) => job.cause, "prose"],
      ["", ({ id, replayable }) => (replayable ? button("Replay", "replay", { id }) : ""), "action"],
    ]),
  };
}
