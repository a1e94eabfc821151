// The list of a model's anomalies.

import { find, modelPath } from "./api.js";
import { THE_END, apart, fixed, when } from "./format.js";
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

function anomalyRow({ stream, step, time, column, actual, expected, anomaly_score: score }, place) {
  const { targets, categorical } = modelAt(place).spec;
  const nothing = targets?.includes(column) && categorical?.includes(column) ? THE_END : null;
  const [came, due] = apart(actual ?? nothing, expected ?? nothing);
  const values = element("span", "values", `${column} `, element("b", "bad", came), `, expected ${due}`);
  return row(
    { model: place.model, stream, column, step },
    stream === place.stream && String(step) === place.step,
    element("span", "line", nameOf(stream), element("span", "hint", when(time, step))),
    element("span", "line hint", values, element("span", "", `score ${fixed(score)}`)),
  );
}
