// The tables under a stream's chart: its steps in figures, what is predicted now, and the skill in each column.

import { THE_END, apart, digitsApart, facts, fixed, percent, plain, signed, skillTone, when, words } from "./format.js";
import { bars, byId, element, fill, fillOrHide, table, tableRow } from "./page.js";
import { linkTo } from "./place.js";
import { predictedColumns, roleOf } from "./steps.js";

const LISTED_STEPS = 7;
const LISTED_CHOICES = 5;

// Those around the chosen step, or the last in view.
export function showSteps(steps, column, chosen) {
  const at = steps.findIndex(({ step }) => step === chosen);
  const end = at < 0 ? steps.length : Math.max(at + Math.ceil(LISTED_STEPS / 2), LISTED_STEPS);
  const listed = steps.slice(0, end).slice(-LISTED_STEPS);
  const needs = listed.map(({ actual, expected }) => digitsApart([actual, expected])).sort((a, b) => a - b);
  const digits = needs[Math.floor(needs.length / 2)];
  const rows = listed.map(({ step, time, actual, expected, score, anomalyColumn }) => {
    const elsewhere = anomalyColumn && anomalyColumn !== column.name ? ` in ${anomalyColumn}` : "";
    const row = tableRow([when(time, step), plain(actual, digits), plain(expected, digits), fixed(score) + elsewhere]);
    return Object.assign(row, { className: anomalyColumn ? "bad" : "", ariaCurrent: String(step === chosen) });
  });
  table("steps", ["Step", column.name, "Expected", "Score"], rows);
}

export function showOutlook(forecast, column) {
  const outlook = forecast?.columns[column.name] ?? {};
  const choices = (outlook.next ?? outlook.classes ?? []).slice(0, LISTED_CHOICES);
  const figure = outlook.total ? estimate(outlook.total.mean, outlook.total) : estimate(outlook.value, outlook);
  const heading = outlook.total ? "Total over the horizon" : outlook.next ? "Most likely next" : "Predicted now";
  byId("outlook").hidden = !choices.length && !figure;
  fill("outlook-name", heading);
  fillOrHide("estimate", figure);
  bars(
    "choices",
    choices.map(({ value, probability }) => [value ?? THE_END, probability]),
    percent,
  );
}

// A number with its outermost quantiles.
function estimate(value, { quantiles = {} }) {
  if (typeof value !== "number") return "";
  const levels = Object.keys(quantiles).sort((a, b) => a - b);
  const [low, high] = [levels[0], levels.at(-1)];
  const [middle, least, most] = apart(value, quantiles[low], quantiles[high]);
  return facts(middle, low !== high && `${least} to ${most} (${plain(100 * low)}–${plain(100 * high)}%)`);
}

export function showColumns(model, status, place, column) {
  const skill = (value) => element("span", skillTone(value), signed(value));
  const rows = predictedColumns(model.spec).map((name) => {
    const link = Object.assign(element("a", "", name), { href: linkTo({ ...place, column: name }) });
    link.tabIndex = -1; // By keyboard, the chart's own menu of columns is quicker.
    const row = tableRow([
      element("span", "", link, element("span", "hint", roleOf(model.spec, name) === "outcome" ? " outcome" : "")),
      skill(status.skill_by_column[name]),
    ]);
    return Object.assign(row, { ariaCurrent: String(name === column.name) });
  });
  if (rows.length > 1) rows.push(tableRow(["The whole stream", skill(status.skill)]));
  table("columns", ["Column", "Skill"], rows);
  const metrics = Object.entries(model.metrics?.[column.name] ?? {});
  const errors = facts(...metrics.map(([name, value]) => `${words(name)} ${plain(value)}`));
  fillOrHide("metrics", errors && `Over all streams: ${errors}`);
}
