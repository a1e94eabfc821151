// The view is the steps on show, `from` and `to` both included. A place gives it by the first that it has of:
// `from` and `to`; the surroundings of a `step`; or the `last` so many steps, which follows the stream as it grows.
//
// The bounds are what a stream offers: its `oldest` and `newest` kept steps, the `horizon` of the forecast after them,
// and the `widest` view that may be read at once.

const AROUND_A_STEP = 120;
const USUAL_STEPS = 240;
const USUAL_HORIZONS = 5;
const NARROWEST = 8;

export const stepIn = (text) => (/^\d{1,15}$/.test(text) ? Number(text) : null);

const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
export const widthOf = ({ from, to }) => to - from + 1;

export function viewOf(place, { oldest, newest, horizon, widest }) {
  const [from, to, step] = [place.from, place.to, place.step].map(stepIn);
  if (from != null && to != null && from <= to) return { from, to: Math.min(to, from + widest + horizon - 1) };
  if (step != null) {
    const end = step > newest ? Infinity : newest + horizon;
    return { from: Math.max(0, step - AROUND_A_STEP), to: Math.min(step + AROUND_A_STEP, end) };
  }
  const last = clamp(stepIn(place.last) ?? Math.max(USUAL_STEPS, USUAL_HORIZONS * horizon), NARROWEST, widest);
  return { from: Math.max(oldest, newest - last + 1), to: newest + Math.min(horizon, last), last };
}

// The nearest view that the stream can fill, as fields of a place.
export function within({ from, to }, { oldest, newest, horizon, widest }) {
  const end = newest + horizon;
  const width = Math.min(Math.max(Math.round(to - from + 1), NARROWEST), widest, end - oldest + 1);
  const start = clamp(Math.round((from + to + 1 - width) / 2), oldest, end - width + 1);
  return { from: start, to: start + width - 1 };
}

export function panned(view, widths, bounds) {
  const steps = widths * widthOf(view);
  return within({ from: view.from + steps, to: view.to + steps }, bounds);
}

// A view that follows the stream goes on doing so. Any other closes in on its chosen step, or its middle.
export function zoomed(view, factor, step, bounds) {
  if (view.last) {
    const shown = bounds.newest - view.from + 1;
    return { last: clamp(Math.round(factor * shown), NARROWEST, bounds.widest) };
  }
  const middle = step != null && view.from <= step && step <= view.to ? step : (view.from + view.to) / 2;
  const reach = (factor * widthOf(view) - 1) / 2;
  return within({ from: middle - reach, to: middle + reach }, bounds);
}
