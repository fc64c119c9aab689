// What the buttons do. Each action returns the words that say how it went, or nothing if it was called off.

import { call } from "./gateway.js";

const PATIENCE_MS = 8000;
const NO_ANSWER = "The gateway or its Redis did not answer. That may still take effect: check once the page is live.";

const dialog = document.querySelector("dialog");
const jobs = (count) => `${count.toLocaleString()} ${count === 1 ? "job" : "jobs"}`;

async function post(route, body) {
  const patience = new AbortController();
  // A cancel walks a queue of any length, so it is awaited for as long as the fleet answers otherwise.
  const timer = setInterval(() => {
    if (route !== "cancel_jobs" || document.body.className === "stale") patience.abort();
  }, PATIENCE_MS);
  const options = { method: "POST", body: JSON.stringify(body), signal: patience.signal };
  const answer = await call(`../v1/client/${route}`, options).catch(() => undefined);
  clearInterval(timer);
  if (answer === undefined || answer?.error?.code === "unavailable") throw new Error(NO_ANSWER);
  if (answer?.error) throw new Error(`That failed: ${answer.error.message}`);
  return answer;
}

function confirmed(question, verb) {
  dialog.querySelector("p").textContent = question;
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

for (const button of dialog.querySelectorAll("button")) {
  button.addEventListener("click", () => dialog.close(button.value));
}

export const actions = {
  async pause({ name }) {
    const changed = await post("set_paused", { name, paused: true });
    return changed ? `${name} starts no more jobs until you resume it.` : `${name} was already paused.`;
  },

  async resume({ name }) {
    const changed = await post("set_paused", { name, paused: false });
    const held = await post("obstacle", { name });
    return `${name} ${changed ? "is resumed" : "was not paused"}${held ? `, but its jobs still wait: ${held}` : ""}.`;
  },

  async replay({ id }) {
    return `The job runs again as ${await post("replay", { id })}.`;
  },

  async cancelBacklog({ tenant, model }) {
    const filter = { tenant, model, state: "queued" };
    const found = await post("cancel_jobs", { filter, dry_run: true });
    if (!found.cancelled) return ["No job can be cancelled.", ...found.notes].join(" ");
    const runs = found.runs.length ? " This stops the bulk runs that sent any of them." : "";
    if (!(await confirmed(`Cancel ${jobs(found.cancelled)} that ${tenant} has waiting for ${model}?${runs}`, "Cancel jobs"))) return "";
    // Jobs that came while the question was open are left alone.
    const done = await post("cancel_jobs", { filter: { ...filter, as_of: found.as_of }, dry_run: false });
    return [`Cancelled ${jobs(done.cancelled)}.`, ...done.notes].join(" ");
  },

  async cancelRun({ id, name }) {
    if (!(await confirmed(`Stop the bulk run ${name}? Its rows so far are kept, and its command resumes it.`, "Stop run"))) return "";
    const { runs } = await post("cancel_jobs", { filter: { run: id }, dry_run: false });
    return runs.length ? `The run ${name} stops.` : `The run ${name} had already ended.`;
  },

  async cancelBatch({ id }) {
    if (!(await confirmed(`Cancel the batch ${id}? Its finished requests are kept.`, "Cancel batch"))) return "";
    const status = await post("cancel_batch", { id });
    return `The batch ${id} ${status === "cancelled" ? "was already cancelled" : "is being cancelled"}.`;
  },
};
