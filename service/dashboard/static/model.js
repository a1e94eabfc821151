// The chosen model: its figures, and what is wrong with it.

import { find, isUnreachable, modelPath } from "./api.js";
import { loadCharts } from "./charts.js";
import { count, facts, moment, percent, signed, skillTone, words } from "./format.js";
import { badge, byId, element, fill, fillOrHide, showView } from "./page.js";
import { diagnosisTone, showTraining } from "./training.js";

let onShow = null;

// The status of the place's model, once it has been read. The parts within a model wait for it.
export const modelAt = (place) => (onShow?.name === place.model ? onShow : null);

export function statusOf(model) {
  const [gravest] = model.concerns;
  if (gravest) return [words(gravest), diagnosisTone(gravest)];
  if (!model.spec.learning) return ["learning off", "hint"];
  return [words(model.status), model.status === "ready" ? "good" : "hint"];
}

export const whyMissing = (kind, name) =>
  isUnreachable(name)
    ? `A browser cannot ask for a ${kind} named “${name}”. Use the client, or another name.`
    : `There is no ${kind} “${name}”. It may have been deleted, or the link may be mistyped.`;

export const chosenModel = {
  panels: ["model"],
  ask: (place) => place.model,

  async read(name) {
    if (isUnreachable(name)) return [];
    return Promise.all([find(modelPath(name)), find(`${modelPath(name)}/gradients`), loadCharts()]);
  },

  show([model, gradients], place) {
    onShow = gradients && model;
    document.title = `${place.model} · bptt`;
    showView("overview");
    fillOrHide("missing-model", !onShow && whyMissing("model", place.model));
    byId("model").hidden = !onShow;
    if (!onShow) return;
    showTitle(model);
    fillOrHide("concerns", ...model.concerns.map((concern) => explain(concern, model, gradients)));
    showMutes(model.spec.mutes);
    showFigures(model);
    showTraining(model, gradients);
  },
};

function showTitle(model) {
  const { network, training, horizon } = model.spec;
  const size = network.layers > 1 ? `${network.layers} × ${network.hidden_size}` : network.hidden_size;
  const method = { truncated: `truncated BPTT, window ${training.window_steps}`, full: "full BPTT", rtrl: "RTRL" };
  fill("model-name", model.name);
  badge("model-status", ...statusOf(model));
  fill("model-spec", facts(`${network.cell} ${size}`, method[training.method], `horizon ${horizon}`));
}

function explain(concern, model, gradients) {
  const explanations = {
    set_aside: `Some events crashed their trainer. ${model.set_aside[0]?.error}`,
    dropped: model.dropped.map(({ events, detail }) => `${count(events)} events. ${detail}`).join(" "),
    worse_than_naive: "A naive guess would do better. Check the worst streams, and the gradients.",
  };
  return element("li", "", element("b", "", `${words(concern)}: `), explanations[concern] ?? gradients.advice);
}

function showMutes(mutes) {
  const now = Date.now();
  const current = mutes.filter(({ from, to }) => Date.parse(from) <= now && now < Date.parse(to)).length;
  const described = ({ from, to, streams }) =>
    element("li", "", `${moment(from)} to ${moment(to)}: ${streams?.join(", ") ?? "all streams"}`);
  byId("mutes").hidden = !mutes.length;
  const total = `${count(mutes.length)} ${mutes.length > 1 ? "mutes" : "mute"}`;
  fill("mute-count", facts(total, current && `${current} in force`));
  fill("mute-list", ...mutes.map(described).reverse());
}

function showFigures(model) {
  const dropped = model.events_dropped > 0 && `${count(model.events_dropped)} dropped`;
  const figures = [
    ["Skill", signed(model.skill), "above 0 beats naive", skillTone(model.skill)],
    ["Coverage", percent(model.coverage), "in the 80% band"],
    ["Events", count(model.events_processed), facts("processed", dropped)],
    ["Backlog", count(model.backlog), "events waiting"],
    ["Updates", count(model.updates), "of the weights"],
    ["Streams", count(model.streams), "share them"],
  ];
  const cards = figures.map(([name, value, meaning, tone = ""]) =>
    element(
      "div",
      "card",
      element("dt", "", name),
      element("dd", `figure ${tone}`, value),
      element("dd", "hint", meaning),
    ),
  );
  fill("figures", ...cards);
}
