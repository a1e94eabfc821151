// The chart of a stream: what came, what was expected, its anomalies, incidents and mutes, and the forecast.

import { colour, draw, line, literal } from "./charts.js";
import { apart, fixed, plain, when, zoneOf } from "./format.js";
import { byId } from "./page.js";
import { timeTicks } from "./ticks.js";
import { widthOf } from "./view.js";

const CHART = "history-chart";
const NAMED_CATEGORIES = 12;
const OTHER_CATEGORIES = "(others)";
const PIXELS_PER_LABEL_CHARACTER = 26;
const HOVER_CHARACTERS = 60;

const pluck = (records, field) => records.map((record) => record[field]);
const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

export function drawHistory({ place, column, steps, forecast, incidents, view, bounds, chosen, drags }) {
  const pixels = byId(CHART).clientWidth;
  const ahead = stepsAhead(forecast, column, view);
  const { traces, heightOf, y } = column.isCategorical ? categories(steps, view, pixels) : numbers(steps, column);
  traces.push(...forecastTraces(ahead), anomalies(steps, column, heightOf));

  const time = [...steps, ...ahead].find((step) => step.time)?.time;
  const ticks = time ? timeTicks([...steps, ...ahead], widthOf(view) / pixels) : { tickformat: ",d" };
  const layout = {
    x: { range: [view.from - 0.5, view.to + 0.5], uirevision: drags + 1, tickcolor: colour("line"), ...ticks },
    xTitle: !time ? "step" : zoneOf(time) === "UTC" ? "UTC" : literal(column.zone),
    y,
    shapes: [...incidentShades(incidents, view, bounds), ...muteShades(steps), ...marks(view, bounds, chosen)],
    empty: steps.length ? "Every value is missing" : "No steps to show",
    hovermode: "x",
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  };
  draw(CHART, JSON.stringify([place.model, place.stream, column.name]), traces, layout, { doubleClick: false });
}

function described({ step, time, actual, expected, score }) {
  const [came, due] = apart(actual, expected).map((text) => literal(shortened(text, HOVER_CHARACTERS)));
  return `${when(time, step)}<br><b>${came}</b><br>expected ${due}<br>score ${fixed(score)}`;
}

const silent = (trace) => ({ ...trace, hoverinfo: "skip" });
const telling = (trace, hovertext) => ({ ...trace, hoverinfo: "text", hovertext });

function numbers(steps, column) {
  const x = pluck(steps, "step");
  const actual = withLonePoints(line("actual", x, pluck(steps, "actual"), "text", { width: 1.3 }));
  const style = column.role === "outcome" ? { width: 1.6 } : { width: 1, dash: "dot" };
  const expected = line("expected", x, pluck(steps, "expected"), "accent", style);
  // An outcome is predicted at every step, and may be known at few.
  const texts = steps.map(described);
  const traces =
    column.role === "outcome" ? [telling(expected, texts), silent(actual)] : [silent(expected), telling(actual, texts)];
  return { traces, heightOf: (value) => value, y: { separatethousands: true, exponentformat: "SI", minexponent: 6 } };
}

// A line cannot show a value between two missing ones.
function withLonePoints(trace) {
  const isLone = (value, at) => value != null && trace.y[at - 1] == null && trace.y[at + 1] == null;
  if (!trace.y.some(isLone)) return trace;
  const size = trace.y.map((value, at) => (isLone(value, at) ? 5 : 0));
  return { ...trace, mode: "lines+markers", marker: { ...trace.marker, size, opacity: 1, line: { width: 0 } } };
}

// The categories that get a row of their own: those of anomalies, then the commonest.
function namedCategories(steps) {
  const weights = new Map();
  for (const { actual, expected, anomalyColumn } of steps) {
    for (const name of [actual, expected]) {
      if (name != null) weights.set(name, (weights.get(name) ?? 0) + (anomalyColumn ? steps.length : 1));
    }
  }
  const ranked = [...weights.keys()].sort((a, b) => weights.get(b) - weights.get(a));
  const named = ranked.slice(0, NAMED_CATEGORIES).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  return { named, hasOthers: ranked.length > named.length };
}

function categories(steps, view, pixels) {
  const { named, hasOthers } = namedCategories(steps);
  const heightOf = (name) => (named.includes(name) ? named.indexOf(name) : named.length);

  // Of the dots that would cover each other, one is drawn.
  const dots = (name, among, marker) => {
    const spot = (step) => `${Math.floor(((step.step - view.from) / widthOf(view)) * pixels)} ${heightOf(step[name])}`;
    const shown = [...new Map(among.map((step) => [spot(step), step])).values()];
    const y = shown.map((step) => heightOf(step[name]));
    return [{ name, mode: "markers", x: pluck(shown, "step"), y, marker }, shown];
  };
  const known = steps.filter(({ actual }) => actual != null);
  const missed = steps.filter(({ actual, expected }) => expected != null && expected !== actual);
  const [rings] = dots("expected", missed, { color: colour("accent"), size: 7, symbol: "circle-open" });
  const [filled, shown] = dots("actual", known, { color: colour("text"), size: 5 });

  const rows = hasOthers ? [...named, OTHER_CATEGORIES] : named;
  const y = {
    tickvals: [...rows.keys()],
    ticktext: rows.map((name) => literal(shortened(name, Math.floor(pixels / PIXELS_PER_LABEL_CHARACTER)))),
    range: [rows.length - 0.5, -0.5],
  };
  return { traces: [silent(rings), telling(filled, shown.map(described))], heightOf, y };
}

function anomalies(steps, column, heightOf) {
  const flagged = steps.filter(({ anomalyColumn }) => anomalyColumn === column.name);
  return silent({
    name: "anomaly",
    mode: "markers",
    x: pluck(flagged, "step"),
    y: pluck(flagged, "actual").map(heightOf),
    marker: { color: colour("bad"), size: 10, line: { color: colour("card"), width: 1.5 } },
    cliponaxis: false,
  });
}

// The steps of the forecast that are in view, each with its quantiles in ascending order.
function stepsAhead(forecast, column, view) {
  const { median: medians = [], mean: means, quantiles } = forecast?.columns[column.name] ?? {};
  const levels = Object.keys(quantiles ?? {}).sort((a, b) => a - b);
  const steps = medians.map((median, at) => ({
    step: forecast.first_step + at,
    time: forecast.time?.[at],
    median,
    mean: means?.[at],
    quantiles: levels.map((level) => ({ level: plain(100 * level), value: quantiles[level][at] })),
  }));
  return steps.filter(({ step }) => view.from <= step && step <= view.to);
}

// The median, in a band for each pair of quantiles from the outside in.
function forecastTraces(ahead) {
  if (!ahead.length) return [];
  const x = pluck(ahead, "step");
  const levels = pluck(ahead[0].quantiles, "level");
  const edge = (at) => ahead.map(({ quantiles }) => quantiles[at].value);
  const traces = [];
  for (let low = 0, high = levels.length - 1; low < high; low += 1, high -= 1) {
    const name = `${levels[low]}–${levels[high]}%`;
    const band = silent({ x, mode: "lines", line: { width: 0, color: colour("accent") }, legendgroup: name, name });
    const filled = { fill: "tonexty", fillcolor: `${colour("accent")}${low ? "38" : "24"}` };
    traces.push({ ...band, y: edge(low), showlegend: false }, { ...band, y: edge(high), ...filled });
  }
  const median = line("forecast", x, pluck(ahead, "median"), "accent", { width: 2.2 });
  return [...traces, telling(median, ahead.map(describedAhead))];
}

function describedAhead({ step, time, median, mean, quantiles }) {
  const [middle, average, ...bounds] = apart(median, mean, ...pluck(quantiles, "value"));
  const lines = quantiles.map(({ level }, at) => `${level}%: ${bounds[at]}`).reverse();
  return [when(time, step), `<b>${middle}</b>`, mean != null && `mean ${average}`, ...lines]
    .filter(Boolean)
    .join("<br>");
}

const UPRIGHT = { yref: "paper", y0: 0, y1: 1, layer: "below" };

// Over the steps from `first` up to `stop`.
function shade(name, first, stop, fillcolor, text = "") {
  const label = { text, textposition: "top center" };
  return { name, type: "rect", ...UPRIGHT, x0: first - 0.5, x1: stop - 0.5, fillcolor, line: { width: 0 }, label };
}

function incidentShades(anomalies, view, bounds) {
  // Newest first, so of those that share an end the earliest stays.
  const firsts = new Map(anomalies.map(({ step, open, ended_step: end }) => [open ? bounds.newest + 1 : end, step]));
  return [...firsts]
    .filter(([stop, first]) => stop != null && stop > view.from && first <= view.to)
    .map(([stop, first]) => shade("incident", first, stop, `${colour("bad")}1f`));
}

function muteShades(steps) {
  const edges = (beside) => steps.filter(({ isMuted }, at) => isMuted && !steps[at + beside]?.isMuted);
  const lasts = edges(1);
  return edges(-1).map(({ step }, at) => shade("muted", step, lasts[at].step + 1, `${colour("line")}b3`, "muted"));
}

// A line at the chosen step, and shade over steps that are gone.
function marks(view, bounds, chosen) {
  const shapes = [];
  if (view.from < bounds.oldest) shapes.push(shade("gone", view.from, bounds.oldest, `${colour("line")}b3`, "gone"));
  if (chosen != null) {
    const stroke = { color: colour("quiet"), width: 1, dash: "dash" };
    shapes.push({ type: "line", ...UPRIGHT, x0: chosen, x1: chosen, line: stroke });
  }
  return shapes;
}
