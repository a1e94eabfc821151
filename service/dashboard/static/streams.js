// The list of a model's streams.

import { find, modelPath } from "./api.js";
import { moment, signed, skillTone } from "./format.js";
import { PagedList, row } from "./list.js";
import { modelAt } from "./model.js";
import { byId, element, nameOf } from "./page.js";
import { settle } from "./place.js";

const list = new PagedList("streams", ["stream-search", "stream-sort"]);
const search = byId("stream-search");
let searchedModel;

export const streamList = {
  panels: ["streams"],

  ask(place) {
    if (!modelAt(place)) return null;
    if (place.model !== searchedModel) search.value = "";
    searchedModel = place.model;
    const sort = byId("stream-sort").value;
    return list.query({ model: place.model, search: search.value.trim(), ...(sort && { sort }) });
  },

  read: async ({ model, ...query }) => (await find(`${modelPath(model)}/streams`, query)) ?? { streams: [], total: 0 },

  show({ streams, total }, place) {
    if (!place.stream && streams.length) settle({ stream: streams[0].name });
    list.show(
      streams.map((stream) => streamRow(stream, place)),
      total,
      "No stream found.",
    );
  },
};

function streamRow({ name, skill, incident_open: isInIncident, last_event: lastEvent }, place) {
  const figure =
    byId("stream-sort").value === "last_event"
      ? element("span", "hint", lastEvent ? moment(lastEvent) : "no time")
      : element("span", "hint", "skill ", element("span", skillTone(skill), signed(skill)));
  const mark = isInIncident ? [element("span", "badge bad", "incident")] : [];
  const line = element("span", "line", nameOf(name), ...mark, figure);
  return row({ model: place.model, stream: name }, name === place.stream, line);
}
