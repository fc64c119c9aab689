// Fetches the overview every few seconds, says when the page is out of date, signs the operator in, and runs actions.

import { actions } from "./actions.js";
import { KEY, call } from "./gateway.js";
import { sections } from "./sections.js";

const REFRESH_MS = 3000;
const OVERDUE_MS = 3000; // an answer that takes longer is still awaited, but the page no longer says "Live"
const GIVE_UP_MS = 20000;
const NOTICE_MS = 8000;
const SETTLE_MS = 600; // a button that is new, or has moved, takes no click for this long
const MAX_ROWS = 10000;
const REFUSALS = {
  invalid_api_key: "That key is not valid.",
  operator_only: "That is a tenant's key. This page needs an operator's.",
};

const [main, form, dialog, keyField, refusal, status, signOut, notice] =
  ["main", "form", "dialog", "#key", "#refusal", "#status", "#sign-out", "#notice"].map((selector) => document.querySelector(selector));

let undrawn = null; // the newest overview, until it is on the page
let problem = null; // why the newest request has brought none
let rows = 50; // in each table
let nextRefresh;
let noticeTimer;
let isPressed = false; // a button that is redrawn between press and release gets no click
let request = new AbortController();

async function refresh() {
  clearTimeout(nextRefresh);
  request.abort(); // its answer would be for another key
  const { signal } = (request = new AbortController());
  const overdue = setTimeout(() => report("the gateway or its Redis does not answer"), OVERDUE_MS);
  const answer = await call(`overview?rows=${rows}`, { signal: AbortSignal.any([signal, AbortSignal.timeout(GIVE_UP_MS)]) })
    .catch((error) => ({ error: { message: `the gateway or its Redis does not answer (${error.message})` } }));
  clearTimeout(overdue);
  if (signal.aborted) return;
  if (answer.error?.code in REFUSALS) {
    showSignIn(sessionStorage.getItem(KEY) ? REFUSALS[answer.error.code] : "");
    return;
  }
  form.hidden = true;
  signOut.hidden = !sessionStorage.getItem(KEY);
  if (!answer.error) undrawn = answer;
  report(answer.error?.message ?? null);
  nextRefresh = setTimeout(refresh, REFRESH_MS);
}

function report(newProblem) {
  problem = newProblem;
  draw();
}

function draw() {
  const selection = getSelection();
  const isHeld = !selection.isCollapsed && selection.containsNode(main, true); // drawing would undo the selection
  if (undrawn && !isHeld && !isPressed) {
    replaceSections(undrawn);
    undrawn = null;
  }
  if (problem) showStatus(`Not updating: ${problem}`, "stale");
  else if (isHeld) showStatus("Not updating while text is selected", "held");
  else showStatus("Live");
}

// A click is meant for the button that the operator saw there, and not for one that has just taken its place.
function replaceSections(overview) {
  const buttons = () => [...main.querySelectorAll("button")];
  const identity = (button) => [button.dataset.action, button.dataset.about, Math.round(button.getBoundingClientRect().top)].join();
  const settled = new Set(buttons().filter((button) => !button.ariaDisabled).map(identity));
  const focused = document.activeElement.dataset.about;
  for (const [id, content] of Object.entries(sections(overview))) document.getElementById(id).replaceChildren(content);
  main.hidden = false;
  for (const button of buttons().filter((button) => !settled.has(identity(button)))) {
    button.ariaDisabled = "true";
    setTimeout(() => (button.ariaDisabled = null), SETTLE_MS);
  }
  buttons().find((button) => button.dataset.about === focused)?.focus({ preventScroll: true });
}

function showStatus(text, look = "") {
  if (status.textContent !== text) status.textContent = text; // or a screen reader would repeat it
  document.body.className = look;
}

function showSignIn(why) {
  sessionStorage.removeItem(KEY);
  dialog.close();
  for (const section of main.querySelectorAll("div[id]")) section.replaceChildren();
  undrawn = null;
  main.hidden = true;
  signOut.hidden = true;
  form.hidden = false;
  refusal.textContent = why;
  showStatus("Signed out");
  keyField.focus();
}

function showNotice(text, look = "") {
  clearTimeout(noticeTimer);
  notice.textContent = text;
  notice.className = look;
  if (look !== "working") noticeTimer = setTimeout(() => notice.replaceChildren(), NOTICE_MS);
}

// The second click of a double click would land on whatever the first one brought there.
addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), { capture: true });

main.addEventListener("click", async ({ target }) => {
  const { action, about } = target.dataset;
  if (!action || target.ariaDisabled || notice.className === "working") return;
  if (action === "showMore") {
    rows = Math.min(4 * rows, MAX_ROWS);
    return refresh();
  }
  showNotice("Working…", "working");
  try {
    showNotice(await actions[action](JSON.parse(about)));
  } catch (error) {
    showNotice(error.message, "trouble");
  }
  if (form.hidden) refresh();
});

main.addEventListener("pointerdown", ({ target }) => (isPressed = "action" in target.dataset));
for (const release of ["pointerup", "pointercancel"]) addEventListener(release, () => setTimeout(() => (isPressed = false)));

form.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, keyField.value);
  form.reset();
  refresh();
});

signOut.addEventListener("click", () => {
  clearTimeout(nextRefresh);
  request.abort();
  showSignIn("");
});

document.addEventListener("selectionchange", () => {
  if (!main.hidden) draw();
});

refresh();
