// Builds the page from text nodes only, so that nothing from a run can become markup.

export const $ = (id) => document.getElementById(id);

export function el(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter(isShown));
  return node;
}

// Only what differs is touched, so selections, scroll positions and focus outlast an update.
export function fill(target, ...children) {
  reconcile(target, el("div", {}, ...children));
}

export function tone(color) {
  return `--tone: var(--${color})`;
}

export function glyph(symbol, color) {
  return el("i", { class: "glyph", style: tone(color), "aria-hidden": true }, symbol);
}

export function pill(state) {
  return el("span", { class: "pill", "data-state": state }, state);
}

// Each column is [heading, what a row shows in it, classes].
export function table(columns, rows) {
  const head = el("tr", {}, columns.map(([heading, , kind]) => el("th", { class: kind }, heading)));
  const body = rows.map((row) => el("tr", {}, columns.map(([, cell, kind]) => el("td", { class: kind }, cell(row)))));
  return el("div", { class: "scroll" }, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}

function isShown(child) {
  return child != null && child !== false;
}

function update(old, fresh) {
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  reconcile(old, fresh);
}

function reconcile(old, fresh) {
  const wanted = [...fresh.childNodes];
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
  wanted.forEach((node, index) => {
    const present = old.childNodes[index];
    if (!present) old.append(node);
    else if (present.isEqualNode(node)) return;
    else if (node instanceof Element && present.nodeName === node.nodeName) update(present, node);
    else present.replaceWith(node);
  });
}
