// One model: its figures, and the health of its gradients.

import { colour, draw, level, line, logAxis } from "./charts.js";
import { badge, bars, byId, count, element, fill, percent, plain, signed, words } from "./page.js";

const KEPT_POINTS = 600;
const RATE_MILLISECONDS = 5000;
const NO_UPDATE = "No update yet";

export function statusOf(model) {
  if (!model.spec.learning) return ["not learning", "warning"];
  return [words(model.status), model.status === "ready" ? "good" : "warning"];
}

export const skillTone = (skill) => (skill == null ? "" : skill >= 0 ? "good" : "bad");

// The service keeps a short history and no rates, so the page adds to its own while a model is on show.
let seen = { name: null };

function remember(model, gradients) {
  if (seen.name !== model.name || model.events_processed < seen.readings.at(-1).events) {
    seen = { name: model.name, points: [], readings: [] };
  }
  const newest = seen.points.at(-1)?.update ?? 0;
  seen.points = [...seen.points, ...gradients.history.filter((point) => point.update > newest)].slice(-KEPT_POINTS);

  const time = Date.now();
  const base = seen.readings.findLast((reading) => reading.time <= time - RATE_MILLISECONDS) ?? seen.readings[0];
  const seconds = (time - base?.time) / 1000;
  const rate = seconds >= 1 ? (model.events_processed - base.events) / seconds : null;
  seen.readings = [...seen.readings, { time, events: model.events_processed, rate }].slice(-KEPT_POINTS);
}

export function showModel(model, gradients) {
  remember(model, gradients);
  showFigures(model);
  showGradients(model, gradients);
  showProgress(model);
}

function showFigures(model) {
  const { network, training, horizon } = model.spec;
  const size = network.layers > 1 ? `${network.layers} × ${network.hidden_size}` : network.hidden_size;
  const method = { truncated: `truncated BPTT, window ${training.window_steps}`, full: "full BPTT", rtrl: "RTRL" };
  fill("model-name", model.name);
  badge("model-status", ...statusOf(model));
  fill("model-spec", `${network.cell} ${size} · ${method[training.method]} · horizon ${horizon}`);

  const [first] = model.set_aside;
  byId("set-aside").hidden = !first;
  if (first) fill("set-aside", `Some events crashed their trainer and were set aside. ${first.error}`);

  const figures = [
    ["Skill", signed(model.skill), "Above 0 beats repeating the last season or value", skillTone(model.skill)],
    ["Coverage", percent(model.coverage), "Recent values inside the 10–90% band; 80% is right"],
    ["Events", count(model.events_processed), "Processed so far"],
    ["Backlog", count(model.backlog), "Events accepted and not yet processed"],
    ["Updates", count(model.updates), "Of the weights"],
    ["Streams", count(model.streams), "That share these weights"],
  ];
  const cards = figures.map(([name, value, title, tone]) =>
    Object.assign(element("div", "card", element("dt", "hint", name), element("dd", tone, value)), { title }),
  );
  fill("figures", ...cards);
}

function showGradients(model, gradients) {
  const { by_lag: lags, by_layer: layers, diagnosis, share_clipped: share } = gradients;
  const updates = seen.points.map((point) => point.update);
  const norms = seen.points.map((point) => point.norm);
  fill("clipped", share == null ? "" : `before clipping · ${percent(share)} clipped`);
  draw("norm-chart", model.name, [line("norm", updates, norms, "accent", { width: 1.2 })], {
    xTitle: "update",
    y: logAxis([...norms, gradients.clip_norm]),
    shapes: [level(gradients.clip_norm, "clip")],
    empty: NO_UPDATE,
  });

  const profile = line("gradient", [...lags.keys()], lags, "accent", { width: 2 });
  draw("lag-chart", model.name, [profile], { xTitle: "steps back", y: logAxis(lags), empty: "Not measured yet" });

  if (model.updates || diagnosis !== "healthy") {
    badge("diagnosis", words(diagnosis), { healthy: "good", window_too_short: "warning" }[diagnosis] ?? "bad");
    fill("advice", gradients.advice);
  } else {
    badge("diagnosis", "waiting", "hint");
    fill("advice", "Training begins once a stream has filled its first window.");
  }
  bars("layers", Object.entries(layers), plain);
}

function showProgress(model) {
  const updates = seen.points.map((point) => point.update);
  const losses = seen.points.map((point) => point.loss);
  draw("loss-chart", model.name, [line("loss", updates, losses, "accent")], { xTitle: "update", empty: NO_UPDATE });

  const errors = model.error_by_horizon;
  const ahead = errors.map((_, index) => index + 1);
  const columns = {
    type: "bar",
    name: "error",
    x: ahead,
    y: errors,
    marker: { color: colour("accent"), opacity: 0.7 },
  };
  draw("horizon-chart", model.name, [columns], {
    xTitle: "steps ahead",
    y: { range: [0, 1.2 * Math.max(1, ...errors)] },
    shapes: [level(1, "")],
    empty: "No forecast checked yet",
  });

  const readings = seen.readings.filter((reading) => reading.rate != null);
  const times = readings.map((reading) => new Date(reading.time).toISOString());
  const rates = line(
    "events a second",
    times,
    readings.map((reading) => reading.rate),
    "good",
  );
  draw("throughput-chart", model.name, [{ ...rates, fill: "tozeroy", fillcolor: `${colour("good")}22` }], {
    xTitle: "UTC",
    x: { tickformat: "%H:%M:%S", nticks: 4 },
    y: { rangemode: "nonnegative" },
    empty: "Measuring",
  });
}
