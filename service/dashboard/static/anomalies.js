// The list of a model's anomalies.

import { find, modelPath } from "./api.js";
import { THE_END, apart, duration, fixed, when, whole } from "./format.js";
import { PagedList, row } from "./list.js";
import { modelAt } from "./model.js";
import { byId, element, nameOf } from "./page.js";

const list = new PagedList("anomalies", ["anomaly-sort", "anomaly-scope"]);

export const anomalyList = {
  panels: ["anomalies"],

  ask(place) {
    const stream = (byId("anomaly-scope").value === "stream" && place.stream) || "";
    return modelAt(place) && list.query({ model: place.model, stream, sort: byId("anomaly-sort").value });
  },

  read: async ({ model, ...query }) =>
    (await find(`${modelPath(model)}/anomalies`, query)) ?? { anomalies: [], total: 0 },

  show({ anomalies, total }, place) {
    list.show(
      anomalies.map((anomaly) => anomalyRow(anomaly, place)),
      total,
      "None recently.",
    );
  },
};

// Whether its incident goes on, or how long it lasted.
function course({ open, time, step, ended, ended_step: endedStep }) {
  if (open) return element("span", "badge bad", "open");
  if (endedStep == null) return "";
  const steps = Math.max(endedStep - step, 1);
  const seconds = (Date.parse(ended) - Date.parse(time)) / 1000;
  const length = seconds > 0 ? duration(seconds) : `${whole(steps)} ${steps > 1 ? "steps" : "step"}`;
  return Object.assign(element("span", "", `lasted ${length}`), { title: `Ended at ${when(ended, endedStep)}` });
}

function anomalyRow(anomaly, place) {
  const { stream, step, time, column, actual, expected, anomaly_score: score } = anomaly;
  const { targets, categorical } = modelAt(place).spec;
  const nothing = targets?.includes(column) && categorical?.includes(column) ? THE_END : null;
  const [came, due] = apart(actual ?? nothing, expected ?? nothing);
  const values = element("span", "values", `${column} `, element("b", "bad", came), `, expected ${due}`);
  return row(
    { model: place.model, stream, column, step },
    stream === place.stream && String(step) === place.step,
    element("span", "line", nameOf(stream), element("span", "hint", when(time, step))),
    element("span", "line hint", values),
    element("span", "line hint", element("span", "", `score ${fixed(score)}`), course(anomaly)),
  );
}
