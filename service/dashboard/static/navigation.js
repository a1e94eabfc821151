// Moving through a stream's history: by button, by time, by mouse and by finger. Each move is a new place.

import { find, streamPath } from "./api.js";
import { wallClock } from "./format.js";
import { byId, enable, onPress } from "./page.js";
import { currentPlace, go } from "./place.js";
import { panned, stepIn, viewOf, widthOf, within, zoomed } from "./view.js";

const LEAST_SWIPE_PIXELS = 12;

const chart = byId("history-chart");
let bounds;
let listening = false;
// Plotly reports the end of every touch as a click, even of one that swiped or scrolled.
let isClick = false;

// A redraw would cut short a drag that is `underway`. Each one `done` gives the axis back to the place.
export const drags = { underway: false, done: 0 };

// Read from the address, not from the chart, so that quick presses add up.
const currentView = () => viewOf(currentPlace(), bounds);

function moveTo(view) {
  const { model, stream, column, step } = currentPlace();
  const keepsStep = view.from != null && stepIn(step) >= bounds.oldest && stepIn(step) <= bounds.newest;
  go({ model, stream, column, step: keepsStep ? step : null, ...view });
}

const zoom = (factor) => zoomed(currentView(), factor, stepIn(currentPlace().step), bounds);

const MOVES = {
  earlier: () => panned(currentView(), -1 / 2, bounds),
  later: () => panned(currentView(), 1 / 2, bounds),
  "zoom-in": () => zoom(1 / 2),
  "zoom-out": () => zoom(2),
  all: () => ({ last: bounds.widest }),
  newest: () => ({}),
};
for (const [id, move] of Object.entries(MOVES)) onPress(byId(id), () => moveTo(move()));

// Call this after each drawing.
export function offerMoves(view, streamBounds) {
  bounds = streamBounds;
  enable(byId("earlier"), view.from > bounds.oldest);
  enable(byId("later"), !view.last && view.to < bounds.newest + bounds.horizon);
  if (listening) return;
  listening = true;
  chart.on("plotly_relayout", (changes) => {
    if (!("xaxis.range[0]" in changes || "xaxis.range[1]" in changes)) return;
    // The axis reaches half a step beyond the view on either side.
    const [left, right] = chart.layout.xaxis.range;
    drags.done += 1;
    moveTo(within({ from: left + 0.5, to: right - 0.5 }, bounds));
  });
  chart.on("plotly_click", ({ points: [{ x: step }] }) => {
    const { from, to } = currentView();
    if (isClick && step <= bounds.newest) go({ ...currentPlace(), last: null, step, from, to });
  });
}

// Plotly would take every touch for itself. This takes only sideways swipes, so the others scroll the page.
let swipeStart = null;
const swipedWidths = (event) => (swipeStart - event.clientX) / chart.querySelector(".nsewdrag").getBBox().width;
const isSwipe = (event) => swipeStart != null && Math.abs(swipeStart - event.clientX) >= LEAST_SWIPE_PIXELS;

function endDrag() {
  if (swipeStart != null) drags.done += 1;
  drags.underway = false;
  swipeStart = null;
}

chart.addEventListener("pointerdown", (event) => {
  drags.underway = isClick = true;
  swipeStart = event.pointerType === "touch" && chart.data?.length ? event.clientX : null;
});
chart.addEventListener("pointermove", (event) => {
  if (!isSwipe(event)) return;
  isClick = false;
  const view = currentView();
  const steps = swipedWidths(event) * widthOf(view);
  Plotly.relayout(chart, { "xaxis.range": [view.from + steps, view.to + steps] });
});
addEventListener("pointerup", (event) => {
  if (isSwipe(event)) moveTo(panned(currentView(), swipedWidths(event), bounds));
  endDrag();
});
addEventListener("pointercancel", () => {
  isClick = false;
  endDrag();
});
addEventListener("contextmenu", endDrag);

// The last kept step that is not after the time, by bisection.
async function stepAt(path, time, { oldest, newest }) {
  let [low, high] = [oldest, newest];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    // The end of a sequence has no time, so it counts as the step after it.
    const found = (await find(`${path}/scores`, { from_step: middle, limit: 2 }))?.time?.find(Boolean);
    if (found && wallClock(found).slice(0, time.length) <= time) low = middle;
    else high = middle - 1;
  }
  return low;
}

byId("seek").addEventListener("submit", async (event) => {
  event.preventDefault();
  const { model, stream, column } = currentPlace();
  const left = location.hash;
  // If the service is away, the page already says so.
  const step = await stepAt(streamPath(model, stream), byId("seek-time").value, bounds).catch(() => null);
  if (step != null && location.hash === left) go({ model, stream, column, step });
});
