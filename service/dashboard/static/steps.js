// A stream's scores as the chart and the tables take them: one column, and a record for each step.

import { THE_END } from "./format.js";

export const predictedColumns = (spec) => [...(spec.targets ?? []), ...spec.outcomes];

export const roleOf = (spec, name) =>
  spec.targets?.includes(name) ? "target" : spec.outcomes.includes(name) ? "outcome" : null;

// Without a role, the model predicts no column of the place's name.
export function columnOf(spec, place) {
  const name = place.column ?? predictedColumns(spec)[0];
  return { name, role: roleOf(spec, name), isCategorical: spec.categorical?.includes(name), zone: spec.timezone };
}

export function stepsOf(scores, view, column) {
  const { actual, expected } = scores.columns[column.name];
  const predictsEnds = column.isCategorical && column.role === "target";
  const columns = Object.values(scores.columns);
  const steps = scores.step.map((step, at) => {
    // Null also stands for a missing step, which has no score.
    const canEnd = predictsEnds && scores.surprise[at] != null;
    const ends = canEnd && columns.every((other) => other.actual[at] == null);
    return {
      step,
      time: scores.time?.[at],
      actual: ends ? THE_END : actual[at],
      expected: expected[at] ?? (canEnd ? THE_END : null),
      score: scores.anomaly_score[at],
      anomalyColumn: scores.anomaly_column[at],
      isMuted: scores.is_muted?.[at] ?? false,
    };
  });
  // Asked for steps that are gone, the service answers with the oldest that it has.
  return steps.filter(({ step }) => step <= view.to);
}
