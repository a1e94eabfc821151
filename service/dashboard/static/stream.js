// The chosen stream: reading the steps in view, and saying so if they are not there.

import { find, isUnreachable, modelPath, streamPath } from "./api.js";
import { showColumns, showOutlook, showSteps } from "./details.js";
import { facts, wallClock, when, whole } from "./format.js";
import { drawHistory } from "./history.js";
import { modelAt, whyMissing } from "./model.js";
import { drags, offerMoves } from "./navigation.js";
import { byId, element, fill, fillOrHide } from "./page.js";
import { currentPlace, go, linkTo } from "./place.js";
import { columnOf, predictedColumns, stepsOf } from "./steps.js";
import { stepIn, viewOf, widthOf } from "./view.js";

const WIDEST_STEPS = 50_000;
// An answer holds every column, so a wide model gets a narrower view.
const WIDEST_VALUES = 200_000;

let awaitsReveal = ["step", "from"].some((field) => field in currentPlace());

export const chosenStream = {
  panels: ["stream", "details"],

  ask(place) {
    const { model, stream, column, step, from, to, last } = place;
    return modelAt(place) && { model, stream, column, step, from, to, last };
  },

  async read(place) {
    if (!place.stream || isUnreachable(place.stream)) return {};
    const { spec } = modelAt(place);
    const path = streamPath(place.model, place.stream);
    const [status, first, forecast, listed] = await Promise.all([
      find(path),
      find(`${path}/scores`, { limit: 1 }),
      find(`${path}/forecast`),
      find(`${modelPath(place.model)}/anomalies`, { stream: place.stream, limit: 1000 }),
    ]);
    if (!status?.steps || !first?.step.length) return { status };

    const bounds = {
      oldest: first.step[0],
      newest: status.steps - 1,
      horizon: forecast?.columns[columnOf(spec, place).name]?.median?.length ?? 0,
      widest: Math.min(WIDEST_STEPS, Math.floor(WIDEST_VALUES / Object.keys(first.columns).length)),
    };
    const view = viewOf(place, bounds);
    const oldestTime = first.time?.[0];
    const isEmpty = view.to < bounds.oldest || view.from > bounds.newest + bounds.horizon;
    if (isEmpty) return { status, bounds, view, oldestTime };
    const scores = await find(`${path}/scores`, { from_step: view.from, limit: widthOf(view) });
    return scores ? { status, forecast, bounds, view, scores, oldestTime, incidents: listed?.anomalies ?? [] } : {};
  },

  show(found, place) {
    const model = modelAt(place);
    const column = columnOf(model.spec, place);
    const notice = whyNotShown(found, place, column);
    const isDrawn = Boolean(column.role && found.scores?.columns[column.name]);
    showTitle(model.spec, found.status, place, column);
    fillOrHide("stream-notice", notice, notice && found.bounds && linkToNewest(place));
    byId("history").hidden = byId("details").hidden = !isDrawn;
    if (isDrawn) showHistory(found, model, place, column);
    if (awaitsReveal) revealChart();
    awaitsReveal = false;
  },
};

function showHistory(found, model, place, column) {
  const { status, forecast, bounds, view, scores, incidents } = found;
  const steps = stepsOf(scores, view, column);
  const chosen = stepIn(place.step);
  const drawn = { place, column, steps, forecast, incidents, view, bounds, chosen, drags: drags.done };
  if (!drags.underway) drawHistory(drawn);
  offerMoves(view, bounds);
  showExtent(found);
  showSteps(steps, column, chosen);
  showOutlook(forecast, column);
  showColumns(model, status, place, column);
}

function showTitle(spec, status, place, column) {
  const names = predictedColumns(spec);
  fill("column", ...names.map((name) => new Option(name, name)));
  Object.assign(byId("column"), { value: column.name, hidden: !status || names.length < 2 });
  fill("stream-name", place.stream ?? "No stream yet");
  const spacing = status?.interval && status.interval !== "event" && `every ${status.interval}`;
  const warming = status?.status === "warming_up" && "warming up";
  const incident = status?.incident_open && "in an incident";
  fill("stream-facts", status ? facts(names.length === 1 && names[0], spacing, warming, incident) : "");
}

function whyNotShown({ status, bounds, view, oldestTime }, place, column) {
  if (!place.stream) return "";
  if (!status) return whyMissing("stream", place.stream);
  if (!bounds || !column.name) return "None of this stream's events has been processed yet, other than plans.";
  if (!column.role) return whyMissing("predicted column", column.name);

  const step = stepIn(place.step);
  const kept = `The history now begins at ${when(oldestTime, bounds.oldest)}; history_steps sets its length.`;
  if (step != null && step < bounds.oldest) return `Step ${whole(step)} and those before it are gone. ${kept}`;
  if (view.to < bounds.oldest) return `These steps are gone. ${kept}`;
  if (step > bounds.newest || view.from > bounds.newest + bounds.horizon) {
    return `This stream has only reached step ${whole(bounds.newest)}. It may have been deleted and begun again.`;
  }
  return "";
}

const linkToNewest = ({ model, stream }) =>
  Object.assign(element("a", "", "Show the newest steps"), { href: linkTo({ model, stream }) });

function showExtent({ bounds, view, oldestTime }) {
  const kept = `steps ${whole(bounds.oldest)}–${whole(bounds.newest)} are kept`;
  const isCapped = widthOf(view) >= bounds.widest;
  fill(
    "extent",
    facts(view.last && "following the newest", kept, isCapped && `${whole(bounds.widest)} fit in one view`),
  );
  byId("seek").hidden = !oldestTime;
  // The browser then refuses a time that is gone, and names the earliest.
  if (oldestTime) byId("seek-time").min = wallClock(oldestTime).slice(0, "2026-01-01T00:00".length);
}

// On a phone, the lists and the chart do not share a screen.
function revealChart() {
  const { top, bottom } = byId("stream").getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) byId("stream").scrollIntoView({ block: "nearest" });
}

for (const list of ["anomalies", "streams", "columns"]) {
  // After the link has been followed, so that Back returns to the list.
  byId(list).addEventListener("click", ({ target }) => target.closest("a") && setTimeout(revealChart));
}
byId("column").addEventListener("change", ({ target }) => go({ ...currentPlace(), column: target.value }));
