// The buttons that act on a job.

import { postAction, setToken } from "./api.js";
import { $, el } from "./dom.js";

let toastTimer;

export function setUpButtons(currentServices) {
  $("checkpoint").onclick = () => perform("checkpoint", {}, "A checkpoint is on its way.");
  $("stop").onclick = async () => {
    if (await confirmed("stop-dialog")) await perform("stop", {}, "Stopping, after a checkpoint.");
  };
  $("scale").onclick = async () => {
    const inputs = currentServices().map(({ service, replicas }) =>
      el("input", { name: service, type: "number", min: 1, max: 4096, required: "", value: Math.max(replicas, 1) }),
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

export async function askForToken() {
  $("token").value = "";
  const isGiven = await confirmed("token-dialog");
  if (isGiven) setToken($("token").value);
  return isGiven;
}

async function perform(name, body, done) {
  try {
    await postAction(name, body);
    toast(done);
  } catch (error) {
    if (error.status !== 401) toast(`That failed: ${error.message}.`);
    else if (await askForToken()) await perform(name, body, done);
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

function toast(text) {
  Object.assign($("toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), 5000);
}
