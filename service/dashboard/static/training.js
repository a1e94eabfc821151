// How a model's training goes: gradients, loss, error and throughput.

import { colour, draw, level, line, logAxis } from "./charts.js";
import { percent, plain, words } from "./format.js";
import { badge, bars, fill } from "./page.js";

const KEPT_POINTS = 600;
const RATE_MILLISECONDS = 5000;
const NO_UPDATE = "No update yet";

const TONES = { healthy: "good", window_too_short: "warning", worse_than_naive: "warning" };
export const diagnosisTone = (diagnosis) => TONES[diagnosis] ?? "bad";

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

export function showTraining(model, gradients) {
  remember(model, gradients);
  showGradients(model, gradients);
  showProgress(model);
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

  if (model.updates || diagnosis !== "healthy") badge("diagnosis", words(diagnosis), diagnosisTone(diagnosis));
  else badge("diagnosis", "no updates", "hint");
  fill("advice", gradients.advice);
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
