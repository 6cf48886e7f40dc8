const audit = JSON.parse(document.getElementById("data").textContent);
const viewer = document.getElementById("viewer");
const editor = document.getElementById("editor");
const editorFields = [...editor.querySelectorAll("input, select")];
const choices = new Set(audit.choices);
const storagePrefix = `classifier-audit:${audit.id}:`;

const ticks = new Map(); // from an image's path to its new label, or to null if it is left out
const suggestions = new Map(); // from a path to the label that its "Change to" box offers
const places = []; // the figure, path and finding of each image on each card, in the page's order
const figuresByPath = new Map();
let viewedIndex = 0; // in `places`
let hasTicksOnlyInMemory = false;

// Labels

// Tells whether `train_dataset.corrections` accepts this text as a label.
function isValidLabel(label) {
  if (typeof label !== "string" || choices.size === 0) return false;
  if (audit.labelKind === "classes") return choices.has(label);
  const parts = label === "" ? [] : label.split(";");
  if (audit.labelKind === "tags") return parts.every((tag) => choices.has(tag));
  return parts.length === audit.choices.length && parts.every((part) => part !== "" && Number.isFinite(Number(part)));
}

function describeLabel(label) {
  return audit.labelKind === "classes" ? label : label.replaceAll(";", "; ") || "(no tag)";
}

function canRelabel(path) {
  return audit.images[path].label !== null && choices.size > 0;
}

// Ticks

// Each image has its own key in the storage, so that two tabs cannot undo each other's ticks.
function loadTick(path) {
  const stored = localStorage.getItem(storagePrefix + path);
  ticks.delete(path);
  if (stored === "exclude") ticks.set(path, null);
  const label = stored?.startsWith("relabel:") ? stored.slice("relabel:".length) : undefined;
  if (isValidLabel(label)) ticks.set(path, label);
}

// Sets an image's new label. Null leaves the image out, and undefined removes its tick.
function setTick(path, label) {
  if (label === undefined) ticks.delete(path);
  else ticks.set(path, label);
  try {
    if (label === undefined) localStorage.removeItem(storagePrefix + path);
    else localStorage.setItem(storagePrefix + path, label === null ? "exclude" : `relabel:${label}`);
  } catch {
    document.getElementById("no-storage").hidden = false;
    hasTicksOnlyInMemory = true;
  }
  showTick(path);
  showCount();
}

// Shows an image's state on all its cards, and in the viewer.
function showTick(path) {
  const tick = ticks.get(path);
  const isRelabelled = typeof tick === "string";
  if (isRelabelled) suggestions.set(path, tick);
  const isViewed = places[viewedIndex].path === path;
  for (const element of [...figuresByPath.get(path), ...(isViewed ? [viewer] : [])]) {
    element.querySelector(".exclude").checked = tick === null;
    element.querySelector(".relabel").checked = isRelabelled;
    element.querySelector(".relabel-choice").hidden = !suggestions.has(path);
    element.querySelector(".new-label").textContent = describeLabel(suggestions.get(path) ?? "");
  }
}

function showCount() {
  document.getElementById("ticked").textContent = `${ticks.size} ticked`;
}

// Saving

// Quotes a CSV cell. Text that starts like a formula gets an apostrophe, or a spreadsheet would run it.
function csvCell(text) {
  const isFormula = /^\s*[=+\-@]/.test(text) && !/^-\d+(\.\d+)?(e[-+]?\d+)?$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function save() {
  // A new tick replaces an earlier correction of the same image.
  const lines = [...new Map([...audit.earlier, ...ticks])].map(([path, label]) =>
    [path, label === null ? "exclude" : "relabel", label ?? ""].map(csvCell).join(","),
  );
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([["path,action,label", ...lines, ""].join("\n")], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
  hasTicksOnlyInMemory = false;
}

// Cards

function fromTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

function showCaption(element, image, name) {
  element.querySelector(".label").textContent = image.label === null ? "" : describeLabel(image.label);
  element.querySelector(".split").textContent = image.split ?? "";
  element.querySelector(".name").textContent = name;
}

function addFigure(card, path, finding) {
  const image = audit.images[path];
  const figure = fromTemplate("image-template");
  figure.dataset.index = places.length;
  showCaption(figure, image, image.name);
  figure.querySelector(".name").title = image.name;
  figure.querySelector(".enlarge").ariaLabel = `Enlarge ${image.name}`;
  if (image.thumbnail) figure.querySelector("img").src = image.thumbnail;
  else figure.querySelector(".enlarge").replaceChildren("No picture");
  figure.querySelector(".edit").hidden = !canRelabel(path);
  card.querySelector(".images").append(figure);
  places.push({ figure, path, finding });
  figuresByPath.set(path, [...(figuresByPath.get(path) ?? []), figure]);
}

function addCards(section) {
  for (const { paths, note, score } of audit.cards[section.id]) {
    const isSuggestion = section.id === "label";
    if (isSuggestion && isValidLabel(note)) suggestions.set(paths[0], note);
    const finding = `${note && !isSuggestion ? `${note}; ` : ""}score ${score.toFixed(3)}`;
    const card = fromTemplate("card-template");
    card.classList.toggle("pair", paths.length > 1);
    card.querySelector(".finding").textContent = finding;
    for (const path of paths) addFigure(card, path, `${section.querySelector("h2").textContent}: ${finding}`);
    section.querySelector(".findings").append(card);
  }
}

// The viewer, which enlarges an image and edits its label

function view(index) {
  viewedIndex = index;
  const { path, finding } = places[index];
  const image = audit.images[path];
  const picture = viewer.querySelector("img");
  picture.hidden = !image.thumbnail;
  if (image.thumbnail) picture.src = image.large ?? image.thumbnail;
  showCaption(viewer, image, path);
  viewer.querySelector(".finding").textContent = finding;
  document.getElementById("position").textContent = `${index + 1} of ${places.length}`;
  document.getElementById("small-copy").hidden = !image.isShrunk || "large" in image;
  showTick(path);
  fillEditor();
  if (!viewer.open) viewer.showModal();
}

function fillEditor() {
  const { path } = places[viewedIndex];
  editor.hidden = !canRelabel(path);
  if (editor.hidden) return;
  const label = ticks.get(path) ?? audit.images[path].label;
  const parts = label.split(";");
  editorFields.forEach((field, index) => {
    if (audit.labelKind === "classes") field.selectedIndex = audit.choices.indexOf(label);
    else if (audit.labelKind === "tags") field.checked = parts.includes(audit.choices[index]);
    else field.value = parts[index];
  });
  showValidity();
}

function showValidity() {
  for (const field of editorFields) field.ariaInvalid = String(!field.validity.valid);
  document.getElementById("invalid").hidden = editorFields.every((field) => field.validity.valid);
}

function labelInEditor() {
  if (audit.labelKind === "classes") return audit.choices[editorFields[0].selectedIndex];
  if (audit.labelKind === "tags") return audit.choices.filter((_, index) => editorFields[index].checked).join(";");
  return editorFields.map((field) => field.value).join(";");
}

function applyEditor() {
  const { path } = places[viewedIndex];
  const label = labelInEditor();
  const isChange = isValidLabel(label) && label !== audit.images[path].label;
  if (isChange) setTick(path, label);
  else if (ticks.get(path) !== null) setTick(path, undefined);
  showValidity();
}

function edit(index) {
  if (!canRelabel(places[index].path)) return;
  view(index);
  editorFields[0].focus();
}

// Mouse, touch and keyboard

// Returns the index in `places` of the image that an element belongs to, or undefined.
function indexAt(element) {
  if (viewer.open) return viewedIndex;
  const figure = element.closest("figure");
  return figure ? Number(figure.dataset.index) : undefined;
}

function moveTo(index) {
  if (!places[index]) return;
  if (viewer.open) return view(index);
  places[index].figure.querySelector(".enlarge").focus({ preventScroll: true });
  places[index].figure.scrollIntoView({ block: "nearest" });
}

function toggleExclusion(index) {
  const { path } = places[index];
  setTick(path, ticks.get(path) === null ? undefined : null);
  if (viewer.open) fillEditor();
}

function toggleRelabelling(index) {
  const { path } = places[index];
  if (!suggestions.has(path)) return edit(index);
  setTick(path, typeof ticks.get(path) === "string" ? undefined : suggestions.get(path));
  if (viewer.open) fillEditor();
}

function firstIndexInSight() {
  const top = document.getElementById("toolbar").getBoundingClientRect().bottom;
  return places.findIndex(({ figure }) => figure.getBoundingClientRect().bottom > top);
}

const clickActions = {
  "#save": save,
  "#close": () => viewer.close(),
  "#previous": (index) => moveTo(index - 1),
  "#next": (index) => moveTo(index + 1),
  ".enlarge": view,
  ".edit": edit,
  ".exclude": toggleExclusion,
  ".relabel": toggleRelabelling,
};

document.addEventListener("click", ({ target }) => {
  if (target === viewer) return viewer.close(); // The click is on the backdrop.
  const selector = Object.keys(clickActions).find((selector) => target.closest(selector));
  if (selector) clickActions[selector](indexAt(target));
});

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  const index = indexAt(event.target);
  if (key === "s" && (event.ctrlKey || event.metaKey) && !event.altKey) {
    if (!event.repeat) save();
  } else if (hasModifier || event.target.matches("[type=number]")) {
    return;
  } else if (key === "arrowleft" || key === "arrowright") {
    const step = key === "arrowleft" ? -1 : 1;
    moveTo(index === undefined ? firstIndexInSight() : index + step);
  } else if (event.target.matches("select")) {
    return; // Letters choose a class by its name.
  } else if (key === "x" && index !== undefined) {
    toggleExclusion(index);
  } else if (key === "c" && index !== undefined) {
    toggleRelabelling(index);
  } else {
    return;
  }
  event.preventDefault();
});

editor.addEventListener("input", applyEditor);
viewer.addEventListener("close", () => moveTo(viewedIndex));

window.addEventListener("storage", ({ key }) => {
  const path = key?.startsWith(storagePrefix) ? key.slice(storagePrefix.length) : undefined;
  if (!figuresByPath.has(path)) return;
  loadTick(path);
  showTick(path);
  showCount();
  if (viewer.open && places[viewedIndex].path === path) fillEditor();
});

window.addEventListener("beforeunload", (event) => {
  if (hasTicksOnlyInMemory) event.preventDefault();
});

document.querySelectorAll("section").forEach(addCards);
try {
  for (const path of figuresByPath.keys()) loadTick(path);
} catch {
  document.getElementById("no-storage").hidden = false;
}
for (const path of figuresByPath.keys()) showTick(path);
showCount();
if (navigator.platform.startsWith("Mac")) {
  for (const key of document.querySelectorAll("kbd")) key.textContent = key.textContent.replace("Ctrl+", "⌘");
}
