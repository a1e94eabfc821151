// Writing to the page. Whatever comes from the service goes in as text, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export const nameOf = (text) => Object.assign(element("span", "name", text), { title: text });

// A list's row that leads to a model, or to one of its streams.
export function row(place, current, ...children) {
  const link = element("a", "", ...children);
  link.href = `#${new URLSearchParams(place)}`;
  link.ariaCurrent = String(current);
  return element("li", "", link);
}

// Nodes that stay are changed in place, so a refresh takes away no focus, selection or half-made click.
function patch(parent, wanted) {
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (node.nodeType === Node.TEXT_NODE || !old.cloneNode().isEqualNode(node.cloneNode())) {
      if (!old.isEqualNode(node)) old.replaceWith(node);
    } else patch(old, [...node.childNodes]);
  });
}

export const fill = (id, ...children) => patch(byId(id), [...element("div", "", ...children).childNodes]);

export function badge(id, text, tone) {
  fill(id, text);
  byId(id).className = `badge ${tone}`;
}

export function bars(id, pairs, format) {
  const largest = Math.max(...pairs.map(([, value]) => value));
  const rows = pairs.map(([name, value]) => {
    const bar = element("span", "bar");
    bar.style.width = `${(100 * value) / largest || 0}%`;
    return [nameOf(name), bar, element("span", "hint", format(value))];
  });
  fill(id, ...rows.flat());
}

function formatter(options) {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (value == null ? "–" : format(value));
}

const whole = formatter({ maximumFractionDigits: 0 });
const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const count = (value) => (value < 100_000 ? whole : compact)(value);
export const percent = formatter({ style: "percent" });
export const signed = formatter({ signDisplay: "exceptZero", minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const plain = (value) => (typeof value === "number" ? String(Number(value.toPrecision(4))) : (value ?? "–"));
export const words = (identifier) => identifier.replaceAll("_", " ");

export function load(tag, attributes) {
  return new Promise((onload, reject) => {
    const onerror = () => reject(new Error("A file did not load."));
    document.head.append(Object.assign(document.createElement(tag), attributes, { onload, onerror }));
  });
}
