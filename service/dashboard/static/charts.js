// Drawing with Plotly. It reads text as markup, so whatever users wrote must pass through `literal`.

import { byId, load } from "./page.js";

export const loadCharts = () => load("static/plotly.min.js");

export const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

export const line = (name, x, y, tone, style = {}) => ({
  name,
  x,
  y,
  mode: y.length === 1 ? "markers" : "lines",
  marker: { color: colour(tone) },
  line: { color: colour(tone), width: 1.6, ...style },
});

export function level(y, text) {
  const color = colour("warning");
  const label = { text, textposition: "end", font: { color, size: 11 } };
  return { type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color, width: 1.2, dash: "dash" }, label };
}

// Whole decades, where Plotly's own ticks crowd each other.
export function logAxis(values) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const [low, high] = [Math.floor(Math.min(...powers)), Math.max(...powers) + 0.25];
  const span = Math.max(high - low, 1.25);
  return { type: "log", range: [low - span / 40, low + span], dtick: Math.ceil(span / 5), tickformat: "~g" };
}

const CONFIG = { displayModeBar: false, responsive: true, showTips: false };
const drawn = new Map();

// A zoom lasts while `subject` stays the same.
export function draw(id, subject, traces, { x = {}, y = {}, xTitle, empty, ...more }, config = {}) {
  const hasData = traces.some((trace) => trace.y.some((value) => value != null));
  const axis = { visible: hasData, gridcolor: colour("line"), zeroline: false, automargin: true };
  const layout = {
    uirevision: subject,
    margin: { l: 8, r: 6, t: 8, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: "system-ui, sans-serif", size: 11, color: colour("quiet") },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    // A finger on a chart should scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: { ...axis, showgrid: false, title: { text: xTitle, standoff: 6, font: { size: 11 } }, ...x },
    yaxis: { ...axis, fixedrange: true, nticks: 5, ticklabelstandoff: 6, hoverformat: ".5~g", ...y },
    ...(hasData ? more : { annotations: [{ text: empty, showarrow: false, xref: "paper", yref: "paper" }] }),
  };
  const picture = JSON.stringify([traces, layout, byId(id).clientWidth]);
  if (drawn.get(id) === picture) return;
  drawn.set(id, picture);
  Plotly.react(id, hasData ? traces : [], layout, { ...CONFIG, ...config });
}
