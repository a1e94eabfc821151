// A model's streams and anomalies, and the chart of the chosen stream.

import { find, modelPath, streamPath } from "./api.js";
import { colour, draw, line } from "./charts.js";
import { bars, byId, count, element, fill, nameOf, percent, plain, row, signed } from "./page.js";

const LISTED = 50;
const AROUND_AN_ANOMALY = 120;

export async function readStreams(model, place) {
  const [page, recent] = await Promise.all([
    find(`${modelPath(model.name)}/streams`, { search: byId("stream-search").value.trim(), limit: LISTED }),
    find(`${modelPath(model.name)}/anomalies`, { limit: LISTED }),
  ]);
  const name = place.stream ?? page?.streams[0]?.name;
  const lists = { page: page ?? { streams: [], total: 0 }, anomalies: recent?.anomalies ?? [], name };
  if (!name) return lists;

  const path = streamPath(model.name, name);
  const span = place.step
    ? { from_step: Math.max(0, place.step - AROUND_AN_ANOMALY) || 0, limit: 2 * AROUND_AN_ANOMALY }
    : { newest: true, limit: Math.max(240, 5 * model.spec.horizon) };
  const [status, scores, forecast] = await Promise.all([
    find(path),
    find(`${path}/scores`, span),
    find(`${path}/forecast`),
  ]);
  return { ...lists, status, scores, forecast };
}

export function showStreams(model, place, found) {
  const { page, anomalies, name, status } = found;
  const streams = page.streams.map((stream) => {
    const facts = element("span", "hint", `${count(stream.steps)} steps · skill ${signed(stream.skill)}`);
    return row({ model: model.name, stream: stream.name }, stream.name === name, nameOf(stream.name), facts);
  });
  fill("streams", ...streams);
  const surplus = page.total - streams.length;
  fill(
    "more-streams",
    surplus > 0 ? `${count(surplus)} more: search to find one.` : page.total ? "" : "No stream found.",
  );
  byId("more-streams").hidden = page.total > 0 && surplus <= 0;
  fill("anomalies", ...anomalies.map((anomaly) => anomalyRow(model, place, anomaly)));

  const columns = [...(model.spec.targets ?? []), ...model.spec.outcomes];
  const column = columns.includes(place.column) ? place.column : columns[0];
  fill("column", ...columns.map((text) => new Option(text, text)));
  Object.assign(byId("column"), { value: column, hidden: columns.length < 2 });
  fill("stream-name", name ?? "Forecast");
  const spacing = status?.interval && status.interval !== "event" && `every ${status.interval}`;
  const facts = [columns.length === 1 && column, spacing, status?.status === "warming_up" && "warming up"];
  fill("stream-facts", facts.filter(Boolean).join(" · "));
  showChart(model, place, found, column);
}

function anomalyRow(model, place, { stream, step, time, column, actual, expected }) {
  const link = row(
    { model: model.name, stream, step, ...(column && { column }) },
    stream === place.stream && String(step) === place.step,
    nameOf(stream),
    element("span", "hint", time?.slice(5, 16).replace("T", " ") ?? `step ${step}`),
    element("span", "hint", element("b", "bad", plain(actual)), `, not ${plain(expected)}`),
  );
  return Object.assign(link, { title: time ?? "" });
}

function showChart(model, place, { name, status, scores, forecast }, column) {
  const outlook = forecast?.columns[column];
  byId("next").hidden = !outlook?.next;
  const choices = (outlook?.next ?? [])
    .slice(0, 5)
    .map(({ value, probability }) => [value ?? "(the end)", probability]);
  bars("next-bars", choices, percent);

  const subject = JSON.stringify([model.name, name, column, place.step]);
  if (!scores?.step.length || !scores.columns[column]) {
    const why = !name ? "No stream to show" : !status ? "There is no such stream" : "No steps to show";
    return draw("forecast-chart", subject, [], { empty: why });
  }
  const timed = Boolean(scores.time && forecast?.time);
  const x = timed ? scores.time : scores.step;
  const { actual, expected } = scores.columns[column];
  const categorical = model.spec.categorical.includes(column);
  const heights = categorical ? scores.surprise : actual;
  const traces = categorical
    ? [line("surprise in nats", x, heights, "text", { width: 1.2 })]
    : [
        line("expected", x, expected, "accent", { width: 1, dash: "dot" }),
        withLonePoints(line("actual", x, actual, "text", { width: 1.3 })),
      ];

  const reachesThePresent = !place.step || scores.step.at(-1) + 1 >= forecast?.first_step;
  if (outlook?.median && reachesThePresent) {
    const future = timed ? forecast.time : outlook.median.map((_, ahead) => forecast.first_step + ahead);
    traces.push(...forecastTraces(future, outlook));
  }
  const flagged = (_, index) => scores.is_anomaly[index] && (categorical || scores.anomaly_column[index] === column);
  const marker = { color: colour("bad"), size: 10, line: { color: colour("card"), width: 1.5 } };
  traces.push({
    name: "anomaly",
    mode: "markers",
    x: x.filter(flagged),
    y: heights.filter(flagged),
    marker,
    cliponaxis: false,
  });

  draw("forecast-chart", subject, traces, {
    xTitle: timed ? "UTC" : "step",
    empty: "Every value is missing",
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  });
}

// A line cannot show a value between two missing ones.
function withLonePoints(trace) {
  const size = trace.y.map((_, index) => (trace.y[index - 1] == null && trace.y[index + 1] == null ? 5 : 0));
  return { ...trace, mode: "lines+markers", marker: { ...trace.marker, size, opacity: 1, line: { width: 0 } } };
}

// The median, in a band for each pair of quantiles from the outside in.
function forecastTraces(x, { median, quantiles }) {
  const levels = Object.keys(quantiles).sort((a, b) => a - b);
  const bands = [];
  while (levels.length > 1) {
    const [low, high] = [levels.shift(), levels.pop()];
    const name = `${plain(100 * low)}–${plain(100 * high)}%`;
    const edge = { x, mode: "lines", line: { width: 0, color: colour("accent") }, legendgroup: name, name };
    const shade = { fill: "tonexty", fillcolor: `${colour("accent")}${bands.length ? "38" : "24"}` };
    bands.push({ ...edge, y: quantiles[low], showlegend: false }, { ...edge, y: quantiles[high], ...shade });
  }
  return [...bands, line("forecast", x, median, "accent", { width: 2.2 })];
}
