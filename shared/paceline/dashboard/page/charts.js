// The curves. The server thins them to what a screen can show, and zooming asks it for finer ones.

import { get } from "./api.js";
import { $, el, fill, glyph } from "./dom.js";
import { duration, whole, words } from "./format.js";
import { colorOf, EVENT_STYLES } from "./theme.js";

const POINTS = 500;
const TITLES = { lr: "Learning rate", lr_factor: "Learning rate factor", auc: "AUC", validation_auc: "Validation AUC" };
const FIRST = ["loss", "throughput", "lr", "lr_factor", "gradient_norm"];
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];

const plotly = new Promise((resolve) => {
  document.head.append(Object.assign(el("script", { src: "static/plotly.min.js" }), { onload: resolve }));
});

const view = { axis: "step", isLogarithmic: false, zoom: null, width: 0 };
let runs = [];
let chosen;
let drawing = plotly;
let isDue = false;

export function setUpCharts() {
  for (const axis of ["step", "seconds"]) {
    $(`by-${axis}`).onclick = () => {
      view.axis = axis;
      for (const each of ["step", "seconds"]) $(`by-${each}`).ariaPressed = each === axis;
      zoomTo(null);
    };
  }
  $("logarithmic").onclick = () => {
    $("logarithmic").ariaPressed = view.isLogarithmic = !view.isLogarithmic;
    drawCharts(runs, chosen);
  };
  $("unzoom").onclick = () => zoomTo(null);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => drawCharts(runs, chosen);
  let timer;
  new ResizeObserver(([{ contentRect }]) => {
    clearTimeout(timer);
    if (contentRect.width !== view.width) timer = setTimeout(() => drawCharts(runs, chosen), 100);
  }).observe($("charts"));
}

export async function fetchCurves(run) {
  run.curves = await get("curves", { run: run.number, points: POINTS });
}

// One at a time, since Plotly loses the axes of a plot that is drawn again before it has finished.
export function drawCharts(allRuns, chosenRun) {
  [runs, chosen] = [allRuns, chosenRun];
  if (!isDue) drawing = drawing.then(drawAll).catch(reportError);
  isDue = true;
  return drawing;
}

async function drawAll() {
  isDue = false;
  if (!runs.every((run) => run.curves) || !chosen) return;
  const charts = groupByChart();
  $("no-curves").hidden = charts.length > 0;
  $("unzoom").hidden = !view.zoom;
  showLegend(charts.find(([name]) => name === "loss")?.[1] ?? []);
  view.width = $("charts").getBoundingClientRect().width;
  const plots = charts.map(([name], place) => plotFor(name, place)); // All are laid out before any is measured.
  await Promise.all(charts.map(([name, lines], place) => draw(plots[place], name, lines)));
}

async function zoomTo(range) {
  view.zoom = range;
  for (const run of runs) {
    run.zoomed = null;
    if (!range) continue;
    const [first, last] = range.map((x) => (view.axis === "step" ? x : convert(run, "seconds", "step", x)));
    const margin = view.axis === "step" ? 1 : 2 * run.curves.width;
    const query = { first: Math.max(Math.floor(first) - margin, 1), last: Math.max(Math.ceil(last) + margin, 1) };
    run.zoomed = await get("curves", { run: run.number, points: POINTS, ...query }).catch(() => null);
  }
  await drawCharts(runs, chosen);
}

// From steps to training time or back, along a run's curve.
function convert(run, from, to, x) {
  const series = (from === "step" && run.zoomed ? run.zoomed : run.curves).series.throughput;
  if (!series?.step.length) return 0;
  const [xs, ys] = [series[from], series[to]];
  const after = xs.findIndex((each) => each >= x);
  if (after <= 0) return ys.at(after);
  return ys[after - 1] + ((x - xs[after - 1]) / (xs[after] - xs[after - 1])) * (ys[after] - ys[after - 1]);
}

// All losses share a chart, and every other figure has its own.
function groupByChart() {
  const charts = new Map();
  for (const run of runs) {
    const { series, width } = run.zoomed ?? run.curves;
    const names = Object.keys(run.curves.series).filter((name) => !(name === "lr_factor" && run.curves.series.lr));
    const losses = names.filter((name) => /(^|_)loss$/.test(name)).sort((a, b) => lossRank(a) - lossRank(b));
    for (const name of [...losses, ...names.filter((each) => !losses.includes(each))]) {
      const chart = losses.includes(name) ? "loss" : name;
      const color = colorOf(runs.length > 1 ? run.number : Math.max(losses.indexOf(name), 0));
      const points = series[name] ?? { step: [], seconds: [], mean: [], low: [], high: [] };
      charts.set(chart, [...(charts.get(chart) ?? []), { run, name, color, width, points }]);
    }
  }
  const rank = (name) => (FIRST.includes(name) ? FIRST.indexOf(name) : FIRST.length);
  return [...charts].sort(([one], [other]) => rank(one) - rank(other));
}

const lossRank = (name) => (name === "loss" ? 0 : name === "validation_loss" ? 1 : 2);
const isValidation = (name) => name.startsWith("validation_");
const label = (name) => (name === "loss" ? "training" : name.replace(/_loss$/, "").replaceAll("_", " "));

function showLegend(losses) {
  const entry = (symbol, color, text) => el("span", {}, glyph(symbol, color), text);
  const lines = runs.length > 1
    ? runs.map((run) => entry("━", colorOf(run.number), run.name))
    : losses.map(({ name, color }) => entry(isValidation(name) ? "●" : "━", color, label(name)));
  if (runs.length > 1 && losses.some(({ name }) => isValidation(name))) lines.push(entry("●", "soft", "validation"));
  const isDrawn = ([kind, { symbol }]) => symbol && chosen.events.some((event) => event.kind === kind);
  const kinds = Object.entries(EVENT_STYLES).filter(isDrawn);
  fill($("legend"), lines, kinds.map(([kind, style]) => entry(style.glyph, style.color, kind)));
}

function plotFor(name, place) {
  let figure = [...$("charts").children].find((each) => each.dataset.chart === name);
  if (!figure) {
    const unit = name === "throughput" && el("small", {}, ` ${chosen.curves.unit}/s`);
    const title = el("h3", {}, TITLES[name] ?? words(name), unit);
    figure = $("charts").appendChild(el("figure", { "data-chart": name }, title, el("div", { class: "plot" })));
  }
  figure.style.order = place;
  return figure.lastChild;
}

async function draw(plot, name, lines) {
  const style = getComputedStyle(document.body);
  const cssColor = (color) => longHex(style.getPropertyValue(`--${color}`).trim());
  const events = placeEvents();
  const traces = lines.flatMap((line) => tracesOf(line, cssColor(line.color)));
  if (name === "loss") traces.push(eventTrace(events, cssColor));
  const isNew = !plot.data;
  const layout = layoutOf(plot, name, lines, events, cssColor, style.fontFamily);
  await Plotly.react(plot, traces, layout, { displayModeBar: false, showTips: false, doubleClick: false });
  if (!isNew) return;
  plot.on("plotly_doubleclick", () => zoomTo(null));
  plot.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change) zoomTo([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
  });
}

// Plotly reads tags in its labels, so whatever comes from a run is escaped.
const escapeLabel = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
const longHex = (hex) => (hex.length === 4 ? hex.replace(/\w/g, "$&$&") : hex);

function tracesOf({ run, name, width, points }, color) {
  const x = points[view.axis];
  const title = escapeLabel(runs.length > 1 ? `${run.name}: ${words(name)}` : TITLES[name] ?? words(name));
  const isPooled = width > 1 && !isValidation(name);
  const line = {
    x,
    y: points.mean,
    meta: name,
    customdata: points.step,
    mode: isValidation(name) || x.length === 1 ? "lines+markers" : "lines",
    line: { color, width: 1.6, dash: isValidation(name) ? "dot" : "solid" },
    marker: { size: x.length > 60 ? 3 : 8 },
    hovertemplate: `${title} <b>%{y:,.4~g}</b><br>${isPooled ? "mean near " : ""}step %{customdata:,.0f}<extra></extra>`,
  };
  if (!isPooled || runs.length > 1) return [line];
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return [{ ...edge, y: points.low }, { ...edge, y: points.high, fill: "tonexty", fillcolor: `${color}2e` }, line];
}

function placeEvents() {
  const steps = (chosen.zoomed ?? chosen.curves).series.throughput?.step ?? [];
  const isInView = ({ step }) => !view.zoom || (steps[0] <= step && step <= steps.at(-1));
  const at = (step) => (view.axis === "step" ? step : convert(chosen, "step", "seconds", step));
  return chosen.events
    .filter((event) => EVENT_STYLES[event.kind].symbol && isInView(event))
    .map((event) => ({ ...event, ...EVENT_STYLES[event.kind], x: at(event.step) }));
}

function eventTrace(events, cssColor) {
  return {
    x: events.map((event) => event.x),
    y: events.map((event) => event.height),
    yaxis: "y2",
    meta: "events",
    mode: "markers",
    cliponaxis: false,
    text: events.map((event) => `${escapeLabel(event.text)}<br>step ${whole(event.step)}`),
    hovertemplate: "%{text}<extra></extra>",
    marker: {
      symbol: events.map((event) => event.symbol),
      color: events.map((event) => cssColor(event.color)),
      size: events.map((event) => (event.kind === "checkpoint" ? 6 : 9)),
      opacity: 1,
      line: { width: 0 },
    },
  };
}

function layoutOf(plot, name, lines, events, cssColor, family) {
  const ends = runs.flatMap((run) => Object.values(run.curves.series).map((each) => each[view.axis].at(-1) ?? 0));
  const range = view.zoom ? [...view.zoom] : [0, 1.01 * Math.max(...ends, view.axis === "step" ? 5 : 1)];
  const axis = { gridcolor: cssColor("line"), zeroline: false };
  const room = Math.max(Math.floor(plot.clientWidth / 90), 3);
  const isSmall = lines.every(({ points }) => points.mean.every((value) => Math.abs(value) < 0.01));
  const isLog = name === "loss" && view.isLogarithmic;
  const rule = ({ x, color }) => ({
    type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", layer: "below", opacity: 0.55,
    line: { color: cssColor(color), width: 1, dash: "dot" },
  });
  return {
    width: plot.clientWidth,
    height: plot.clientHeight,
    margin: { l: 48, r: 18, t: 6, b: 24 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family, size: 11.5, color: cssColor("soft") },
    showlegend: false,
    hovermode: "closest",
    hoverdistance: 40,
    hoverlabel: { bgcolor: cssColor("card"), bordercolor: cssColor("gray"), font: { family, color: cssColor("text") } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    shapes: events.filter((event) => event.ruled).slice(-40).map(rule),
    xaxis: { ...axis, range, showgrid: false, showline: true, linecolor: cssColor("line"), ticklabelstandoff: 4, ...ticksOf(range, room) },
    yaxis: {
      ...axis,
      autorange: true,
      fixedrange: true,
      nticks: 6,
      ticklabelstandoff: 4,
      type: isLog ? "log" : "linear",
      minorloglabels: "complete",
      rangemode: name === "loss" || isValidation(name) ? "normal" : "tozero",
      tickformat: isSmall ? ".1~e" : "",
      labelalias: { "0e+0": "0" },
      exponentformat: "SI",
      minexponent: 2,
    },
    ...(name === "loss" && { yaxis2: { overlaying: "y", range: [-0.025, 1.05], visible: false, fixedrange: true } }),
  };
}

function ticksOf([start, end], room) {
  if (view.axis === "step") return { nticks: room, tickformat: ",~r" };
  const least = (end - start) / room;
  const gap = TICK_SECONDS.find((each) => each >= least) ?? Math.ceil(least / 86400) * 86400;
  const tickvals = Array.from({ length: room + 1 }, (_, index) => (Math.ceil(start / gap) + index) * gap);
  return { tickvals, ticktext: tickvals.map(duration) };
}
