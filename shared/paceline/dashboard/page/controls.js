// The buttons that act on a job.

import { hasToken, postAction, setToken } from "./api.js";
import { $, el } from "./dom.js";
import { duration, whole } from "./format.js";

const CHECKPOINT_MS = 60000;
const TOAST_MS = 5000;

let toastTimer;
let askedCheckpoint = null;

export function setUpButtons(currentOverview) {
  $("checkpoint").onclick = async () => {
    if (isSaved(currentOverview())) return toast(savedAlready(currentOverview()));
    askedCheckpoint = { before: currentOverview().checkpoint_step, at: performance.now() };
    showButtons(currentOverview(), true);
    if (!(await perform("checkpoint", {}, "A checkpoint is on its way."))) askedCheckpoint = null;
  };
  $("stop").onclick = async () => {
    if (await confirmed("stop-dialog")) await perform("stop", {}, "Stopping, after a checkpoint.");
  };
  $("scale").onclick = async () => {
    const inputs = currentOverview().stages.map(({ service, replicas, wanted }) =>
      el("input", { name: service, type: "number", min: 1, max: 4096, required: "", value: Math.max(wanted ?? replicas, 1) }),
    );
    $("counts").replaceChildren(...inputs.map((input) => el("label", {}, input.name, input)));
    if (!(await confirmed("scale-dialog"))) return;
    // A member may be restarting just now, so a count that was left alone must not be sent.
    const changed = inputs.filter((input) => input.value !== input.defaultValue);
    const replicas = Object.fromEntries(changed.map((input) => [input.name, input.valueAsNumber]));
    const told = changed.map((input) => `${input.name} to ${input.value}`).join(", ");
    if (changed.length) await perform("scale", { replicas }, `Scaling ${told}.`);
  };
}

export function showButtons(overview, isConnected) {
  if (askedCheckpoint && reportCheckpoint(overview, askedCheckpoint)) askedCheckpoint = null;
  for (const button of $("actions").children) button.disabled = !isConnected;
  $("checkpoint").disabled ||= Boolean(askedCheckpoint);
}

const isSaved = (overview) => overview.checkpoint_step === overview.step;
const savedAlready = (overview) => `Step ${whole(overview.step)} is saved already.`;

// Returns whether the wait for it is over.
function reportCheckpoint(overview, { before, at }) {
  const late = `No checkpoint has come in ${duration(CHECKPOINT_MS / 1000)}. The job may be stalled, or still writing it.`;
  if (overview.checkpoint_step !== before) toast(`The checkpoint of step ${whole(overview.checkpoint_step)} is written.`);
  else if (isSaved(overview)) toast(savedAlready(overview));
  else if (performance.now() - at > CHECKPOINT_MS) toast(late, CHECKPOINT_MS);
  else return false;
  return true;
}

export async function askForToken() {
  $("wrong-token").hidden = !hasToken();
  $("token").value = "";
  const isGiven = await confirmed("token-dialog");
  if (isGiven) setToken($("token").value);
  return isGiven;
}

async function perform(name, body, done) {
  try {
    await postAction(name, body);
    toast(done);
    return true;
  } catch (error) {
    if (error.status !== 401) toast(`That failed: ${error.message}.`);
    return error.status === 401 && (await askForToken()) && perform(name, body, done);
  }
}

function confirmed(id) {
  const dialog = $(id);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

function toast(text, shownMs = TOAST_MS) {
  Object.assign($("toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), shownMs);
}
