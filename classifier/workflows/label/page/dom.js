// Builds elements. Text always becomes a text node, so a name can never be read as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "path", "circle", "text"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child !== null));
  return node;
}

// Returns a button that runs one of `actions` in main.js, with an optional value.
export function button(text, action, { value = null, key = null, ...attributes } = {}) {
  const label = element("span", {}, text);
  return element("button", { type: "button", "data-action": action, "data-value": value, ...attributes },
    label, key && element("kbd", {}, key));
}

// Replaces the children only if they would differ, and keeps the focus on the same button.
export function fill(parent, ...children) {
  const fresh = element("div", {}, ...children);
  if (fresh.innerHTML === parent.innerHTML) return;
  const focused = parent.contains(document.activeElement) ? { ...document.activeElement.dataset } : null;
  parent.replaceChildren(...fresh.childNodes);
  const isSame = ({ dataset }) => dataset.action === focused.action && dataset.value === focused.value;
  if (focused) [...parent.querySelectorAll("button")].find(isSame)?.focus();
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const number = (value) => value.toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

let toastTimer;

// Shows a short message above the toolbar.
export function toast(text) {
  byId("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").textContent = ""), 6000);
}
