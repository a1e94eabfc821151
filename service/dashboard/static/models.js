// The list of models, those in trouble first.

import { get, root, token } from "./api.js";
import { count, signed, skillTone } from "./format.js";
import { PagedList, row } from "./list.js";
import { statusOf } from "./model.js";
import { byId, element, fill, nameOf, showView } from "./page.js";
import { settle } from "./place.js";

const SEARCH_FROM_MODELS = 8;

const list = new PagedList("models", ["model-search"]);

export const modelList = {
  panels: ["models"],
  ask: () => list.query({ sort: "concerns", search: byId("model-search").value.trim() }),
  read: (query) => get("v1/models", query),

  show({ models, total }, place) {
    const search = byId("model-search");
    if (!total && !search.value && !place.model) return showFirstCommand();
    showView("overview");
    if (!place.model && models.length) settle({ model: models[0].name });
    search.hidden = total < SEARCH_FROM_MODELS && !search.value && document.activeElement !== search;
    list.show(
      models.map((model) => modelRow(model, place)),
      total,
      "No model found.",
    );
  },
};

function modelRow(model, place) {
  const [status, tone] = statusOf(model);
  const skill = element("span", "", "skill ", element("span", skillTone(model.skill), signed(model.skill)));
  return row(
    { model: model.name },
    model.name === place.model,
    element(
      "span",
      "line",
      nameOf(model.name),
      element("small", model.concerns.length ? `badge ${tone}` : tone, status),
    ),
    element("span", "line hint", skill, element("span", "", `backlog ${count(model.backlog)}`)),
  );
}

function showFirstCommand() {
  showView("empty");
  const lines = [
    `curl ${new URL("v1/models/first/streams/one/events", root)}`,
    token.get() && `-H "Authorization: Bearer $BPTT_API_TOKEN"`,
    `-H 'Content-Type: application/json'`,
    `-d '{"value": [3, 5, 8, 5, 3, 5, 8, 5]}'`,
  ];
  fill("first-command", lines.filter(Boolean).join(" \\\n  "));
}
