// Keeping the page fresh. Each part polls at its own pace, so a slow list holds up no chart.

import { byId } from "./page.js";
import { currentPlace } from "./place.js";

const LEAST_PAUSE_MILLISECONDS = 1000;
const LONGEST_PAUSE_MILLISECONDS = 10_000;
// A part whose answers are costly keeps the service and the browser busy for about a sixth of the time.
const PAUSE_PER_WORK = 5;

const watches = [];
let report = () => {};

// `ask(place)` gives the question, or nothing while the part is not needed. `read(question)` fetches the answer, and
// `show(answer, place)` draws it. The elements named in `panels` are dimmed while they hold another question's answer.
class Watch {
  error = null;
  #part;
  #asked;
  #shown = null;
  #round = 0;
  #timer;

  constructor(part) {
    this.#part = part;
  }

  follow() {
    if (JSON.stringify(this.#part.ask(currentPlace())) !== this.#asked) this.refresh();
    else if (this.#shown && this.#shown.hash !== location.hash) this.#show(this.#shown.answer);
  }

  async refresh() {
    clearTimeout(this.#timer);
    const round = ++this.#round;
    const question = this.#part.ask(currentPlace());
    if (JSON.stringify(question) !== this.#asked) {
      this.#asked = JSON.stringify(question);
      this.#shown = this.error = null;
      this.#dim(true);
    }
    if (!question || document.hidden) return;

    const began = performance.now();
    const [outcome] = await Promise.allSettled([this.#part.read(question)]);
    if (round !== this.#round) return;
    // The address changes a moment before the page is told.
    if (JSON.stringify(this.#part.ask(currentPlace())) !== this.#asked) return this.refresh();
    this.error = outcome.reason ?? null;
    // A first answer may have waited for a library to load, which says nothing of the next one's cost.
    const isTypical = this.#shown && !this.error;
    try {
      if (!this.error) this.#show(outcome.value);
    } finally {
      const pause = isTypical ? Math.min(PAUSE_PER_WORK * (performance.now() - began), LONGEST_PAUSE_MILLISECONDS) : 0;
      this.#timer = setTimeout(() => this.refresh(), Math.max(LEAST_PAUSE_MILLISECONDS, pause));
    }
    report(watches.map((watch) => watch.error).filter(Boolean));
    followAll();
  }

  #show(answer) {
    this.#shown = { answer, hash: location.hash };
    this.#dim(false);
    this.#part.show(answer, currentPlace());
  }

  #dim(dimmed) {
    for (const id of this.#part.panels ?? []) byId(id).ariaBusy = String(dimmed);
  }
}

// Call this when anything changes that a question depends on.
export function followAll() {
  for (const watch of watches) watch.follow();
}

// `onErrors` gets the errors of all parts after each answer.
export function watchAll(parts, onErrors) {
  watches.push(...parts.map((part) => new Watch(part)));
  report = onErrors;
  document.addEventListener("visibilitychange", () => watches.forEach((watch) => watch.refresh()));
}
