// Writing to the page. Whatever comes from the service goes in as text, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export const nameOf = (text) => Object.assign(element("span", "name", text), { title: text });

export function showView(view) {
  for (const main of document.querySelectorAll("body > main")) main.hidden = main.id !== view;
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

export function fillOrHide(id, ...children) {
  const present = children.filter(Boolean);
  fill(id, ...present);
  byId(id).hidden = !present.length;
}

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

export const tableRow = (cells, tag = "td") => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));

export const table = (id, headings, rows) =>
  fill(id, element("thead", "", tableRow(headings, "th")), element("tbody", "", ...rows));

// Unlike `disabled`, this lets a button keep the focus.
export const enable = (button, enabled) => (button.ariaDisabled = String(!enabled));

export function onPress(button, act) {
  button.addEventListener("click", () => button.ariaDisabled === "true" || act());
}

const loads = new Map();

// A script or a style sheet, once.
export function load(url) {
  const start = (onload, reject) => {
    const onerror = () => {
      loads.delete(url);
      reject(new Error(`${url} did not load`));
    };
    const [tag, source] = url.endsWith(".css") ? ["link", { rel: "stylesheet", href: url }] : ["script", { src: url }];
    document.head.append(Object.assign(document.createElement(tag), source, { onload, onerror }));
  };
  if (!loads.has(url)) loads.set(url, new Promise(start));
  return loads.get(url);
}
