// Polls the API and keeps the page current. It needs no connection to last, so a restart only delays it.

import { ApiError, get, takeTokenFromAddress } from "./api.js";
import { drawCharts, fetchCurves, setUpCharts } from "./charts.js";
import { askForToken, setUpButtons } from "./controls.js";
import { $ } from "./dom.js";
import { duration, moment, percent } from "./format.js";
import { EVENT_STYLES, hasEnded } from "./theme.js";
import { showCheckpoints, showEvents, showOverview, showRuns } from "./panels.js";
import { showSamples } from "./samples.js";

const POLL_MS = 1000;
const LATE_MS = 4000;
const FOLDER_MS = 5000;
const REDRAW_MS = { soonest: 2000, latest: 20000 };

let runs = [];
let chosen;
let canAct = false;
let lastAnswerAt = null;
let folderReadAt = -Infinity;

async function connect() {
  const listed = await get("runs");
  runs = listed.runs.map((run, number) => ({ ...run, number, events: [] }));
  [chosen, canAct] = [runs[0], listed.actions.length > 0];
}

async function refresh() {
  if (!runs.length) await connect();
  const late = setTimeout(showConnectionError, LATE_MS);
  try {
    for (const run of runs) run.overview = await get("overview", { run: run.number });
  } finally {
    clearTimeout(late);
  }
  lastAnswerAt = Date.now() / 1000;
  show();
  const stale = runs.filter(needsCurves);
  for (const run of stale) await reloadRun(run);
  if (stale.length) drawCharts(runs, chosen);
  if (stale.some((run) => run.hasNewEvents) || performance.now() - folderReadAt > FOLDER_MS) await showFolder();
}

// Drawing is the page's one large cost, so it waits until there is a difference to see.
function needsCurves({ overview, drawn }) {
  if (!drawn || drawn.last_mark !== overview.last_mark || drawn.state !== overview.state) return true;
  const waited = performance.now() - drawn.at;
  const growth = Math.abs(overview.step - drawn.step) / Math.max(overview.step, 1);
  return growth > 0 && waited >= (growth > 0.01 ? REDRAW_MS.soonest : REDRAW_MS.latest);
}

async function reloadRun(run) {
  run.hasNewEvents = run.drawn?.last_mark !== run.overview.last_mark;
  if (run.hasNewEvents) {
    const { marks } = await get("marks", { run: run.number });
    run.events = marks.filter(({ kind }) => kind in EVENT_STYLES);
  }
  await fetchCurves(run);
  run.drawn = { ...run.overview, at: performance.now() };
}

async function showFolder() {
  const run = chosen;
  folderReadAt = performance.now();
  showEvents(run.events);
  showCheckpoints((await get("checkpoints", { run: run.number })).checkpoints, run.events);
  await showSamples(run.number);
}

function show() {
  const { overview, name, location } = chosen;
  const isStalled = overview.stalled_seconds != null;
  const stall = isStalled && `No step has finished for ${duration(overview.stalled_seconds)}.`;
  const notice = (isStalled || overview.state === "pending") && overview.notice;
  showState(isStalled ? "stalled" : overview.state, overview.error || [stall, notice && `The coordinator says: ${notice}`].filter(Boolean).join(" "));
  Object.assign($("name"), { textContent: name, title: location });
  const isUnderWay = overview.state === "running" && overview.steps;
  document.title = `${isUnderWay ? percent(overview.step / overview.steps) : overview.state} · ${name} · Paceline`;
  $("page").hidden = false;
  $("actions").hidden = !canAct || hasEnded(overview);
  showRuns(runs, chosen);
  showOverview(overview);
}

function showConnectionError(error) {
  if (error?.status) return showState("reconnecting", `The server says: ${error.message}`);
  if (chosen?.overview && hasEnded(chosen.overview)) return;
  const since = lastAnswerAt ? ` since ${moment(lastAnswerAt)}` : "";
  const hint = chosen ? ` If the run has ended, this shows it: paceline dashboard ${chosen.location}` : "";
  showState("reconnecting", `The server has not answered${since}.${hint}`);
}

function showState(state, text) {
  const isDisconnected = state === "reconnecting";
  $("state").textContent = $("state").dataset.state = $("banner").dataset.state = state;
  Object.assign($("banner"), { textContent: text, hidden: !text });
  document.body.classList.toggle("stale", isDisconnected);
  for (const button of $("actions").children) button.disabled = isDisconnected;
}

async function poll() {
  try {
    if (!document.hidden || !lastAnswerAt) await refresh();
  } catch (error) {
    if (!(error instanceof ApiError)) reportError(error);
    showConnectionError(error);
    if (error.status === 401) await askForToken();
  }
  setTimeout(poll, POLL_MS);
}

$("runs").onclick = ({ target }) => {
  chosen = runs[target.closest("tr")?.querySelector("[data-run]")?.dataset.run] ?? chosen;
  show();
  drawCharts(runs, chosen);
  showFolder();
};

takeTokenFromAddress();
setUpButtons(() => chosen.overview.stages);
setUpCharts();
poll();
