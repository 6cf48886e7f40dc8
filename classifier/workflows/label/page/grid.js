// Draws a screen of images in groups, and keeps track of the current image and the selection.
//
// An image may have several cards, as in a review of duplicates. Its state belongs to its id.

import { byId, counted, element } from "./dom.js";
import * as outbox from "./outbox.js";
import { pictureUrl } from "./server.js";

const MARKS = { skipped: "Skipped", unusable: "Unusable", unlabelled: "No label", unreadable: "Cannot be read" };
const screen = byId("screen");
const selected = new Set();
let cards = []; // {node, image, group, wasSeen}, in the order shown
let position = 0;
let anchor = 0; // where a range that is selected with Shift starts
let wasSelectedByClick = false; // Such a selection ends when the arrow keys move on.
let onChange = () => {};
export let isTouched = false;

export const whenChanged = (listener) => (onChange = listener);
export const current = () => cards[position]?.image;
// The enlarged image hides the selection, so keys then act on that image alone.
export const hasSelection = () => selected.size > 0 && !byId("viewer").open;
export const asList = (label) => (label === null ? [] : [label].flat());

const distinct = (images) => [...new Map(images.map((image) => [image.id, image])).values()];
export const images = () => distinct(cards.map((card) => card.image));

// Returns the images that have been scrolled into view. Only those may be confirmed all at once.
export function seenImages() {
  const bottom = byId("toolbar").getBoundingClientRect().top;
  for (const card of cards) {
    const box = card.node.getBoundingClientRect();
    card.wasSeen ||= box.top + 0.7 * box.height < bottom;
  }
  return distinct(cards.filter((card) => card.wasSeen).map((card) => card.image));
}

// Returns the images that a key or a button acts on: the selected ones, or else the current one.
export function targets() {
  return hasSelection() ? images().filter((image) => selected.has(image.id)) : [current()].filter(Boolean);
}

// Returns an image's state and label as the user has last set them, saved or not.
export function stateOf(image, unsent = outbox.unsent()) {
  const decision = unsent.get(image.id);
  if (!decision) return { state: image.state, label: image.label, isSaved: true };
  return { state: decision.state ?? "person", label: decision.label ?? null, isSaved: false };
}

// Shows groups of {title, note, images}. `emptyText` is shown if there are none.
export function show(groups, emptyText) {
  cards = [];
  selected.clear();
  position = anchor = 0;
  isTouched = false;
  const sections = groups.map((group) => {
    const nodes = group.images.map((image) => {
      const picture = element("img", { src: pictureUrl(image.id, "small"), alt: "", draggable: "false" });
      const attributes = { role: "option", class: "image", title: image.name, "data-id": image.id };
      const node = element("div", attributes, picture, element("span", { class: "chip" }));
      cards.push({ node, image, group });
      return node;
    });
    const note = element("span", { class: "note" }, group.note ?? String(nodes.length));
    const list = { role: "listbox", "aria-multiselectable": "true", "aria-label": group.title };
    return element("section", { class: "group" },
      element("h3", { title: group.title }, element("span", {}, group.title), note),
      element("div", list, ...nodes));
  });
  const hadFocus = screen.contains(document.activeElement) || document.activeElement === document.body;
  screen.replaceChildren(...(sections.length ? sections : [element("p", { class: "card empty" }, emptyText)]));
  screen.setAttribute("aria-busy", "false");
  redraw();
  if (hadFocus) cards[0]?.node.focus({ preventScroll: true });
}

// Copies fields into every card of one image.
export function update(id, fields) {
  for (const { image } of cards) if (image.id === id) Object.assign(image, fields);
}

// Returns what to show under an image: its label, its mark or its suggestion.
export function caption(image, unsent = outbox.unsent()) {
  const { state, label, isSaved } = stateOf(image, unsent);
  const spelt = (names) => asList(names).join(", ") || "no tag";
  if (!isSaved) return { kind: "unsent", text: `${label === null ? MARKS[state] : spelt(label)} (not saved yet)` };
  if (state === "person" && image.finding && !image.isDecided) {
    const doubt = image.finding.kind === "label" ? `, or ${spelt(image.suggestion)}?` : "";
    return { kind: "suspect", text: spelt(label) + doubt };
  }
  if (state === "person") return { kind: state, text: `✓ ${spelt(label)}` };
  if (state === "model" && image.isBlind) return { kind: "unlabelled", text: MARKS.unlabelled };
  if (state === "model") return { kind: "suggested", text: `${spelt(label)}?` };
  if (state === "unlabelled" && image.suggestion !== null) return { kind: "suggested", text: `${spelt(image.suggestion)}?` };
  return { kind: state, text: MARKS[state] };
}

export function redraw() {
  const unsent = outbox.unsent();
  cards.forEach(({ node, image }, index) => {
    const { kind, text } = caption(image, unsent);
    node.dataset.state = kind;
    node.classList.toggle("current", index === position);
    node.tabIndex = index === position ? 0 : -1;
    node.setAttribute("aria-selected", selected.has(image.id));
    node.setAttribute("aria-label", `${text}: ${image.name}`);
    node.querySelector(".chip").textContent = text;
    node.title = `${text}\n${image.name}`;
  });
  const description = selected.size ? `${counted(selected.size, "image")} selected` : "The outlined image";
  byId("targets").textContent = cards.length ? description : "";
  onChange();
}

export function moveTo(index, extendsSelection = false) {
  if (!cards[index]) return;
  isTouched = true;
  position = index;
  if (extendsSelection) {
    const range = cards.slice(Math.min(anchor, index), Math.max(anchor, index) + 1);
    for (const { image } of range) selected.add(image.id);
  } else {
    anchor = index;
  }
  redraw();
  focus();
}

export function focus() {
  if (document.querySelector("dialog[open]") || !cards[position]) return;
  cards[position].node.focus({ preventScroll: true });
  cards[position].node.scrollIntoView({ block: "nearest" });
}

function moveByKey(index, extendsSelection) {
  if (wasSelectedByClick && !extendsSelection) selected.clear();
  wasSelectedByClick = false;
  moveTo(cards[index] ? index : position, extendsSelection);
}

export const moveBy = (steps, extendsSelection) => moveByKey(position + steps, extendsSelection);

// Moves to the nearest card in the row above (-1) or below (1).
export function moveByRow(direction, extendsSelection) {
  if (!cards.length) return;
  const from = cards[position].node.getBoundingClientRect();
  const distances = cards.map(({ node }) => {
    const box = node.getBoundingClientRect();
    const down = direction * (box.top - from.top);
    return down > from.height / 2 ? 100 * down + Math.abs(box.left - from.left) : Infinity;
  });
  const nearest = Math.min(...distances);
  if (nearest < Infinity) moveByKey(distances.indexOf(nearest), extendsSelection);
}

export const moveToFirst = (test) => moveTo(cards.findIndex(({ image }) => test(image)));

// Moves to the first image that has not been seen, and scrolls it to the top. Tells if there is one.
export function showUnseen() {
  const index = cards.findIndex((card) => !card.wasSeen);
  if (index < 0) return false;
  cards[index].node.scrollIntoView({ block: "start" });
  moveTo(index);
  return true;
}

// Clears the selection after a decision, and steps past the images that it was about.
export function advance() {
  const done = new Set(targets().map((image) => image.id));
  selected.clear();
  const next = cards.findIndex(({ image }, index) => index >= position && !done.has(image.id));
  moveTo(next < 0 ? position : next);
}

export function toggle() {
  const id = current()?.id;
  if (id !== undefined && !selected.delete(id)) selected.add(id);
  moveTo(position);
}

function selectOnly(chosen) {
  selected.clear();
  for (const { image } of chosen) selected.add(image.id);
  moveTo(position);
}

export const selectGroup = () => selectOnly(cards.filter(({ group }) => group === cards[position].group));
export const selectAll = () => selectOnly(cards);
export const selectNone = () => selectOnly([]);

screen.addEventListener("click", (event) => {
  wasSelectedByClick = true;
  const index = cards.findIndex(({ node }) => node.contains(event.target));
  if (index >= 0) {
    moveTo(index, event.shiftKey);
    if (!event.shiftKey) toggle();
  } else if (event.target.closest("h3")) {
    moveTo(cards.findIndex(({ node }) => event.target.closest("section").contains(node)));
    selectGroup();
  }
});

// Asks again for the pictures that failed to load while the server was away.
export function reloadBrokenPictures() {
  for (const picture of screen.querySelectorAll("img")) {
    if (picture.complete && !picture.naturalWidth) picture.src = picture.getAttribute("src");
  }
}

for (const type of ["scroll", "resize"]) addEventListener(type, () => onChange(), { passive: true });
