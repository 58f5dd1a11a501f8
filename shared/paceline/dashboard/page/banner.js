// The run's state, and what there is to say about it: a stall, a failure, or how to go on.

import { $, el, fill } from "./dom.js";
import { duration, whole } from "./format.js";
import { hasEnded, stateOf } from "./theme.js";

export function showRunState(overview) {
  if (hasEnded(overview)) return showState(stateOf(overview), ...ending(overview));
  if (overview.submission?.has_started === false) return showState("pending", queued(overview.submission));
  const isStalled = overview.stalled_seconds != null && (overview.records == null || overview.waiting_for);
  const stall = isStalled && `No step has finished for ${duration(overview.stalled_seconds)}.`;
  const notice = (isStalled || overview.state === "pending") && overview.notice;
  showState(isStalled ? "stalled" : overview.state, stall, notice && `The coordinator says: ${notice}`);
}

// Each part is a sentence or an element.
export function showState(state, ...parts) {
  const shown = parts.filter(Boolean).map((part) => (part instanceof Node ? part : el("p", {}, part)));
  $("state").textContent = $("state").dataset.state = $("banner").dataset.state = state;
  $("banner").hidden = !shown.length;
  fill($("banner"), shown);
  document.body.classList.toggle("stale", state === "reconnecting");
}

function queued({ on, id }) {
  const sentence = `It was submitted to ${on}${id ? ` as job ${id}` : ""}, and has not started. `;
  return el("p", {}, sentence, el("code", {}, "paceline status"), ` asks ${on} about it.`);
}

function ending(overview) {
  const { state, error, resume, submission } = overview;
  const [step, saved] = [whole(overview.step), overview.checkpoint_step];
  if (state === "succeeded") return [`It finished at step ${step}.`];
  const how = overview.is_interrupted ? "was interrupted" : state === "failed" ? "failed" : "was stopped";
  const from = saved == null ? "It has no checkpoint, and starts again with" : `It resumes from the checkpoint of step ${whole(saved)} with`;
  const [cause, traceback] = splitError(error ?? "");
  return [
    cause && el("p", {}, el("strong", {}, cause)),
    submission?.has_started === false ? `It ${how} before it started on ${submission.on}.` : `It ${how} at step ${step}.`,
    el("p", {}, `${from} `, resume ? el("code", {}, resume) : "the command that started it."),
    traceback && el("pre", {}, traceback),
  ];
}

// Python puts the exception after its traceback.
function splitError(error) {
  const found = error.match(/^Traceback \(most recent call last\):\n[^]*^ .*\n/m);
  if (!found) return [error, ""];
  const [before, after] = [error.slice(0, found.index), error.slice(found.index + found[0].length)];
  return [`${before.trim()} ${after.trim()}`, found[0] + after.split("\n")[0]];
}
