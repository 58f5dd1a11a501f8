// Everything on the page but the charts. Each function shows one part of what the API returns.

import { $, el, fill, glyph, pill, table, tone } from "./dom.js";
import { brief, bytes, duration, figure, moment, percent, whole, words } from "./format.js";
import { colorOf, EVENT_STYLES, hasEnded, stateOf } from "./theme.js";

const SHARES = {
  data: ["waiting for data", "orange"],
  pull: ["pull", "teal"],
  compute: ["compute", "blue"],
  push: ["push", "purple"],
  update: ["optimizer", "green"],
  validate: ["validation", "pink"],
  others: ["waiting for others", "gray"],
};

const MOST_FIGURES = 6;

const heading = (title, note) => el("h2", {}, title, note && el("small", {}, note));
const empty = (text) => el("p", { class: "empty" }, text);
const unit = (text) => el("small", {}, ` ${text}`);

export function showOverview(overview) {
  showFigures(overview);
  showBottleneck(overview);
  showPipeline(overview);
  showMembers(overview);
  showServers(overview.servers);
  showTables(overview);
  showAudits(overview);
  showBadRecords(overview);
}

export function showRuns(runs, chosen) {
  const name = (run) => el(
    "button",
    { "data-run": run.number, "aria-pressed": run === chosen, title: run.location },
    glyph("●", colorOf(run.number)),
    run.name,
  );
  const columns = [
    ["Run", name],
    ["State", ({ overview }) => pill(stateOf(overview))],
    ["Steps", ({ overview }) => whole(overview.step), "number"],
    ["Loss", ({ overview }) => figure(overview.loss), "number"],
    ["Validation loss", ({ overview }) => figure(overview.validation?.loss), "number minor"],
    ["Throughput", ({ overview }) => `${brief(overview.throughput)} ${overview.unit}/s`, "number minor"],
    ["Trained for", ({ overview }) => duration(overview.seconds), "number minor"],
  ];
  $("runs").hidden = runs.length < 2;
  fill($("runs"), heading("Runs", "Choose one to see its details"), table(columns, runs));
}

export function showSettings(runs, chosen) {
  const value = (run) => (key) => el("code", {}, run.settings?.[key] ?? "–");
  const name = ["Setting", (key) => key, "wrap"];
  const own = Object.keys(chosen.settings ?? {});
  $("settings").hidden = !own.length;
  fill($("settings"), heading("Settings"), table([name, ["Value", value(chosen), "wrap"]], own));
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings ?? {})))];
  const differing = keys.filter((key) => new Set(runs.map((run) => run.settings?.[key])).size > 1);
  $("differences").hidden = !differing.length;
  const columns = [name, ...runs.map((run) => [run.name, value(run), "wrap"])];
  fill($("differences"), heading("Settings that differ"), table(columns, differing));
}

export function showEvents(events) {
  const styleOf = (event) => EVENT_STYLES[event.kind];
  const columns = [
    ["When", (event) => moment(event.time), "soft"],
    ["Step", (event) => whole(event.step), "number"],
    ["What", (event) => [glyph(styleOf(event).glyph, styleOf(event).color), event.text], "wrap"],
  ];
  const listed = events.filter((event) => event.kind !== "checkpoint").reverse();
  fill($("events"), heading("Events"), listed.length ? table(columns, listed) : empty("No kills, joins or rollbacks."));
}

export function showCheckpoints(checkpoints, events) {
  const written = ({ step }) => events.findLast((event) => event.kind === "checkpoint" && event.step === step)?.time;
  const columns = [
    ["Step", (each) => whole(each.step)],
    ["Folder", (each) => el("code", { title: each.location }, each.location.split("/").pop()), "minor"],
    ["Written", (each) => moment(written(each)), "number"],
    ["Size", (each) => (each.bytes == null ? "damaged" : bytes(each.bytes)), "number"],
  ];
  fill($("checkpoints"), heading("Checkpoints"), checkpoints.length ? table(columns, checkpoints) : empty("None yet."));
}

export function showServers(servers) {
  const columns = [
    ["Address", ({ url, pid }) => el("code", { title: `process ${pid}` }, url), "wrap"],
    ["Host", ({ host }) => host, "minor"],
    ["Serves", ({ step }) => (step == null ? "nothing yet" : `step ${whole(step)}`), "number"],
  ];
  $("servers").hidden = !servers.length;
  fill($("servers"), heading("Servers"), table(columns, servers));
}

function showFigures(overview) {
  const { step, steps, epoch, epochs, validation } = overview;
  const figures = [
    ["Step", whole(step), steps && unit(`of ${whole(steps)}`)],
    (epochs || epoch > 0) && ["Epoch", whole(epoch + 1), epochs && unit(`of ${whole(epochs)}`)],
    ["Loss", figure(overview.loss)],
    ...Object.entries(validation ?? {}).slice(0, MOST_FIGURES).map(([name, value]) => [
      `Validation ${name.replaceAll("_", " ").replace(/\bauc\b/, "AUC")}`,
      figure(value),
    ]),
    overview.records != null && ["Records", brief(overview.records)],
    overview.seconds_behind != null && !hasEnded(overview) && ["Behind the stream", duration(overview.seconds_behind)],
    overview.delta_step != null && ["Ready for servers", `step ${whole(overview.delta_step)}`],
    overview.parent && ["Forked from", overview.parent.run.split("/").pop(), unit(`at step ${whole(overview.parent.step)}`)],
    ["Throughput", brief(overview.throughput), unit(`${overview.unit}/s`)],
    ["Trained for", duration(overview.seconds)],
    !hasEnded(overview) && (steps || overview.records == null) && ["Time left", duration(overview.seconds_left)],
  ];
  const tile = ([name, ...value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value));
  fill($("figures"), figures.filter(Boolean).map(tile));
  $("progress").hidden = !steps;
  $("progress").value = overview.state === "succeeded" ? 1 : steps ? step / steps : 0;
}

function showBottleneck({ bottleneck }) {
  $("bottleneck").hidden = !bottleneck;
  if (!bottleneck) return;
  const [finding, ...rest] = bottleneck.sentence.split(":");
  const parts = Object.entries(SHARES).map(([key, [name, color]]) => ({ name, color, share: bottleneck.shares[key] }));
  const seen = parts.filter(({ share }) => share >= 0.005);
  const piece = ({ color, share }) => el("span", { style: `${tone(color)}; flex: ${Math.round(1000 * share)}` });
  const entry = ({ name, color, share }) => el("span", {}, glyph("■", color), `${name} ${percent(share)}`);
  fill(
    $("bottleneck"),
    el("p", {}, el("strong", {}, `${finding}:`), rest.join(":")),
    el("div", { class: "shares" }, seen.map(piece)),
    el("div", { class: "legend" }, seen.map(entry)),
  );
}

function showPipeline(overview) {
  const cause = overview.bottleneck?.cause.replace("straggler", "trainer").replace("optimizer", "params");
  const box = (view) => {
    const role = view.service === cause ? "limiting" : cause === "link" && view.service === "params" ? "link" : "";
    const queue = !hasEnded(overview) && el("span", {}, `${whole(view.queue)} queued`);
    const asked = view.wanted != null && view.wanted !== view.replicas ? `, ${view.wanted} asked for` : "";
    const isAhead = view.unit === "chunks" && view.rate === 0 && overview.throughput > 0;
    const badge = role === "limiting" && el("span", { class: "pill" }, "bottleneck");
    return el(
      "li",
      { class: `service ${role}`, "data-service": view.service },
      el("h3", {}, words(view.service), el("small", {}, `× ${view.replicas}${asked}`), badge),
      el("p", { class: "rate" }, isAhead ? ["idle", unit("its chunks are ready")] : [brief(view.rate), unit(`${view.unit}/s`)]),
      el("span", { class: "meter" }, el("span", { style: `width: ${percent(view.busy ?? 0)}` })),
      el("footer", { class: "soft" }, el("span", {}, `${percent(view.busy)} busy`), queue),
    );
  };
  $("pipeline").hidden = !overview.stages.length;
  const waves = overview.waves && `${overview.waves} ${overview.waves > 1 ? "waves" : "wave"} a step`;
  const copies = overview.copies > 1 && `${overview.copies} copies of each shard`;
  const boxes = el("ol", { class: "services" }, overview.stages.map(box));
  fill($("pipeline"), heading("Pipeline", [`${overview.mode} mode`, waves, copies].filter(Boolean).join(", ")), boxes);
}

function showMembers(overview) {
  const isOver = hasEnded(overview);
  const columns = [
    ["Member", (member) => el("code", { title: `process ${member.pid}` }, member.id)],
    ["Host", (member) => member.host, "minor"],
    !isOver && ["State", (member) => pill(member.state)],
    ["Busy", (member) => percent(member.busy), "number minor"],
    ["Restarts", (member) => whole(member.restarts), "number"],
    ["Memory", (member) => bytes(member.memory), "number"],
  ];
  const members = overview.members.toSorted((one, other) => one.id.localeCompare(other.id, "en", { numeric: true }));
  $("members").hidden = !members.length;
  fill($("members"), heading("Members", isOver && "at the end"), table(columns.filter(Boolean), members));
}

function showTables({ tables }) {
  const columns = [
    ["Table", ({ name }) => (name == null ? "dense parameters" : el("code", {}, name)), "wrap"],
    ["Shard", ({ shard }) => whole(shard), "number"],
    ["Rows", ({ name, rows }) => [whole(rows), name == null && unit("values")], "number"],
    ["Size", (share) => bytes(share.bytes), "number"],
  ];
  $("tables").hidden = !tables.length;
  fill($("tables"), heading("Tables"), table(columns, tables));
}

function showAudits({ audited_batches: audited, disagreements }) {
  const columns = [
    ["Left out", ({ member }) => member, "wrap"],
    ["Host", ({ host }) => host, "wrap"],
    ["Batch", ({ batch }) => whole(batch)],
    ["Unchecked since step", ({ back_to: step }) => whole(step)],
  ];
  const found = disagreements.length ? table(columns, disagreements) : empty("No disagreement.");
  fill($("audits"), heading("Audits", `${whole(audited)} ${audited === 1 ? "batch" : "batches"} computed again`), found);
}

function showBadRecords({ skipped_records: skipped, bad_records: records }) {
  const where = ({ file, reason, ...place }) => [
    el("code", { title: file }, file.split("/").pop()),
    unit(Object.entries(place).map((pair) => pair.join(" ")).join(", ")),
  ];
  const columns = [["Where", where, "wrap"], ["Why", ({ reason }) => reason, "wrap"]];
  const note = skipped > 0 && `${whole(skipped)} skipped${skipped > records.length ? `; the first ${records.length}` : ""}`;
  fill($("bad-records"), heading("Bad records", note), records.length ? table(columns, records) : empty("None."));
}
