// Times along an axis of steps. On such an axis a clock change folds nothing, and bursts of events stay apart.

import { wallClock } from "./format.js";

const TICK_PIXELS = 85;
const ENOUGH_TICKS = 3;

const through = (sample) => (time) => time.slice(0, sample.length);
const dateOf = through("2026-01-01");
const clockTo = (sample) => (time) => time.slice("2026-01-01T".length).slice(0, sample.length);
const hours = (count) => (time) => `${dateOf(time)} ${Math.floor(clockTo("00")(time) / count)}`;

// From coarse to fine: the period that a time lies in, and how much of the clock its tick needs.
const PERIODS = [
  [through("2026"), ""],
  [through("2026-01"), ""],
  [dateOf, ""],
  [hours(6), "00:00"],
  [hours(1), "00:00"],
  [through("2026-01-01T00:0"), "00:00"],
  [through("2026-01-01T00:00"), "00:00"],
  [through("2026-01-01T00:00:0"), "00:00:00"],
  [through("2026-01-01T00:00:00"), "00:00:00"],
  [(time) => time, "00:00:00.000"],
];

// Ticks where the coarsest period begins that does so often enough.
export function timeTicks(steps, stepsPerPixel) {
  const timed = steps.filter(({ time }) => time).map(({ step, time }) => ({ step, time: wallClock(time) }));
  const beginnings = ([period]) => timed.filter(({ time }, at) => at && period(time) !== period(timed[at - 1].time));
  const chosen = PERIODS.find((period) => beginnings(period).length >= ENOUGH_TICKS);
  const clock = clockTo(chosen ? chosen[1] : "00:00:00");

  const ticks = [];
  for (const tick of chosen ? beginnings(chosen) : timed) {
    if (!ticks.length || tick.step - ticks.at(-1).step >= TICK_PIXELS * stepsPerPixel) ticks.push(tick);
  }
  const labels = ticks.map(({ time }, at) => {
    const isNewDay = !at || dateOf(time) !== dateOf(ticks[at - 1].time);
    return [clock(time), isNewDay && dateOf(time)].filter(Boolean).join("<br>");
  });
  return { tickvals: ticks.map(({ step }) => step), ticktext: labels, tickangle: 0, ticks: "outside" };
}
