// A list of links that comes a page at a time. It is one stop for the Tab key, and the arrow keys move within it.

import { whole } from "./format.js";
import { byId, element, enable, fill, onPress } from "./page.js";
import { linkTo } from "./place.js";
import { followAll } from "./watch.js";

const PAGE_ROWS = 50;
const TYPING_PAUSE_MILLISECONDS = 150;

export function row(place, current, ...children) {
  const link = element("a", "", ...children);
  link.href = linkTo(place);
  link.ariaCurrent = String(current);
  return link;
}

export class PagedList {
  #id;
  #cursor = 0;
  #filter;
  #range = element("span", "hint");
  #previous = element("button", "", "‹");
  #next = element("button", "", "›");
  #pager = element("div", "pager", this.#range, this.#previous, this.#next);

  // `controls` are the ids of the inputs that choose what is listed.
  constructor(id, controls) {
    this.#id = id;
    this.#previous.ariaLabel = `Previous ${id}`;
    this.#next.ariaLabel = `Next ${id}`;
    this.#pager.hidden = true;
    byId(id).after(this.#pager);
    byId(id).addEventListener("keydown", (event) => this.#moveFocus(event));
    onPress(this.#previous, () => this.#turnTo(this.#cursor - PAGE_ROWS));
    onPress(this.#next, () => this.#turnTo(this.#cursor + PAGE_ROWS));

    let typing;
    for (const control of controls) {
      byId(control).addEventListener("input", ({ target }) => {
        clearTimeout(typing);
        // A choice holds at once, or it would undo a turn of the page that follows it.
        if (target.type === "search") typing = setTimeout(followAll, TYPING_PAUSE_MILLISECONDS);
        else followAll();
      });
    }
  }

  // The filter with the page to ask for. A new filter starts from the first.
  query(filter) {
    if (JSON.stringify(filter) !== this.#filter) {
      this.#filter = JSON.stringify(filter);
      this.#cursor = 0;
      byId(this.#id).scrollTop = 0;
    }
    return { ...filter, cursor: this.#cursor, limit: PAGE_ROWS };
  }

  show(links, total, whenEmpty) {
    const list = byId(this.#id);
    const focused = list.contains(document.activeElement) ? document.activeElement : null;
    const stop =
      links.find((link) => link.href === focused?.href) ??
      links.find((link) => link.ariaCurrent === "true") ??
      links[0];
    for (const link of links) link.tabIndex = link === stop ? 0 : -1;
    fill(this.#id, ...links.map((link) => element("li", "", link)));
    // The focus stays with its row when new ones push it down.
    if (focused) list.querySelector("[tabindex='0']")?.focus({ preventScroll: true });
    list.dataset.empty = whenEmpty;

    const end = Math.min(this.#cursor + PAGE_ROWS, total);
    this.#pager.hidden = total <= PAGE_ROWS;
    this.#range.textContent = `${whole(this.#cursor + 1)}–${whole(end)} of ${whole(total)}`;
    enable(this.#previous, this.#cursor > 0);
    enable(this.#next, end < total);
    if (this.#cursor >= total) this.#cursor = Math.max(0, Math.ceil(total / PAGE_ROWS) - 1) * PAGE_ROWS;
  }

  #turnTo(cursor) {
    this.#cursor = Math.max(0, cursor);
    byId(this.#id).scrollTop = 0;
    followAll();
  }

  #moveFocus(event) {
    const links = [...byId(this.#id).querySelectorAll("a")];
    const at = links.indexOf(event.target);
    const target = links[{ ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: links.length - 1 }[event.key]];
    if (!target) return;
    event.preventDefault();
    event.target.tabIndex = -1;
    target.tabIndex = 0;
    target.focus();
  }
}
