// Polls the API and keeps the page current. It needs no connection to last, so a restart only delays it.

import { ApiError, get, takeTokenFromAddress } from "./api.js";
import { showRunState, showState } from "./banner.js";
import { drawCharts, fetchCurves, setUpCharts } from "./charts.js";
import { askForToken, setUpButtons, showButtons } from "./controls.js";
import { $ } from "./dom.js";
import { moment, percent } from "./format.js";
import { EVENT_STYLES, hasEnded } from "./theme.js";
import { showCheckpoints, showEvents, showOverview, showRuns, showServers, showSettings } from "./panels.js";
import { showSamples } from "./samples.js";

const POLL_MS = 1000;
const LATE_MS = 4000;
const FOLDER_MS = 5000;
const REDRAW_MS = { soonest: 2000, latest: 20000 };

let runs = [];
let chosen;
let canAct = false;
let isCutOff = false;
let lastAnswerAt = null;
let folderReadAt = -Infinity;

async function connect() {
  const listed = await get("runs");
  runs = listed.runs.map((run, number) => ({ ...run, number, events: [] }));
  chosen = runs.find(({ name }) => `#${encodeURIComponent(name)}` === location.hash) ?? runs[0];
  canAct = listed.actions.length > 0;
}

async function refresh() {
  if (!runs.length) await connect();
  const late = setTimeout(showConnectionError, LATE_MS);
  try {
    for (const run of runs) run.overview = await get("overview", { run: run.number });
  } finally {
    clearTimeout(late);
  }
  if (isCutOff) canAct = (await get("runs")).actions.length > 0; // Another server may have taken the port.
  [lastAnswerAt, isCutOff] = [Date.now() / 1000, false];
  show();
  const stale = runs.filter(needsCurves);
  for (const run of stale) await reloadRun(run);
  if (stale.length) drawCharts(runs, chosen);
  if (stale.some((run) => run.hasNewEvents || hasEnded(run.overview)) || performance.now() - folderReadAt > FOLDER_MS) await showFolder();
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
  if (run.drawn?.state !== run.overview.state) run.settings = (await get("settings", { run: run.number })).settings;
  await fetchCurves(run);
  run.drawn = { ...run.overview, at: performance.now() };
}

async function showFolder() {
  const run = chosen;
  folderReadAt = performance.now();
  showEvents(run.events);
  showSettings(runs, run);
  showCheckpoints((await get("checkpoints", { run: run.number })).checkpoints, run.events);
  await showSamples(run.number);
}

function show() {
  const { overview, name, location } = chosen;
  showRunState(overview);
  showButtons(overview, true);
  Object.assign($("name"), { textContent: name, title: location });
  const isUnderWay = overview.state === "running" && overview.steps;
  document.title = `${isUnderWay ? percent(overview.step / overview.steps) : overview.state} · ${name} · Paceline`;
  $("page").hidden = false;
  $("actions").hidden = !canAct || hasEnded(overview);
  showRuns(runs, chosen);
  showOverview(overview);
}

function showConnectionError(error) {
  if (chosen?.overview) showButtons(chosen.overview, false);
  if (error?.status) return showState("reconnecting", `The server says: ${error.message}`);
  if (chosen?.overview && hasEnded(chosen.overview)) return showServers([]); // The rest stays true.
  const since = lastAnswerAt ? ` since ${moment(lastAnswerAt)}` : "";
  const hint = chosen ? ` If the run has ended, this shows it: paceline dashboard ${chosen.location}` : "";
  showState("reconnecting", `The server has not answered${since}.${hint}`);
}

async function update() {
  try {
    await refresh();
  } catch (error) {
    if (!(error instanceof ApiError)) reportError(error);
    isCutOff = true;
    showConnectionError(error);
    if (error.status === 401 && !$("token-dialog").open) await askForToken();
  }
}

async function poll() {
  if (!document.hidden || !lastAnswerAt) await update();
  setTimeout(poll, POLL_MS);
}

// A hidden tab does not poll. When this request ends, the job may have ended, and its last state is there only briefly.
async function stayPresent() {
  const askedAt = performance.now();
  const hasBroken = await get("presence").then(() => false, () => true);
  isCutOff ||= hasBroken;
  if (lastAnswerAt) update(); // Not awaited: the job may end while the charts are drawn.
  setTimeout(stayPresent, Math.max(askedAt + POLL_MS - performance.now(), 0));
}

$("runs").onclick = ({ target }) => {
  chosen = runs[target.closest("tr")?.querySelector("[data-run]")?.dataset.run] ?? chosen;
  history.replaceState(null, "", `#${encodeURIComponent(chosen.name)}`);
  show();
  drawCharts(runs, chosen);
  showFolder();
};

takeTokenFromAddress();
setUpButtons(() => chosen.overview);
setUpCharts();
poll();
stayPresent();
