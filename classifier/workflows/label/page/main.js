// Runs the page: loads the views, turns keys and clicks into actions, and keeps in step with the server.

import * as dialogs from "./dialogs.js";
import { button, byId, counted, element, fill, number, setText, toast } from "./dom.js";
import * as grid from "./grid.js";
import * as outbox from "./outbox.js";
import { CLASS_KEYS, showStatus, tabsOf } from "./progress.js";
import { get, post, Refused, Unreachable } from "./server.js";
import * as views from "./views.js";

const POLL_MILLISECONDS = 1000;

let status = null;
let view = { kind: "next" };
let total = 0; // how many images or findings the whole view has
let loads = 0; // Only the newest request for a view is shown.
let isLoading = false;
let needsLoading = true; // True while the view on the screen is not the one that was asked for.
let lastChange = null; // what Undo would take back
let saves = 0;
let shownVersion = null; // the server's version of the labels that the cards show
let dismissedNews = null;
let connectionProblem = null;

const classNames = () => status.classes.map(({ name }) => name);
const describe = (ids) => get("/api/images", ids.map((id) => ["id", id]));
const isOpen = (image) => ["unlabelled", "model"].includes(grid.stateOf(image).state);
const needsReview = (image) => !image.isDecided && grid.stateOf(image).state === "person";

// Talking to the server

// Runs some requests, and shows any failure in plain words.
async function attempt(work) {
  try {
    await work();
  } catch (error) {
    if (error instanceof Unreachable) connectionProblem = error.message;
    else if (!(error instanceof Refused)) throw error;
    if (!dialogs.showProblem(error.message) && error instanceof Refused) toast(error.message);
  }
  grid.redraw();
}

function sendChanges() {
  return outbox.send((decisions, answer) => {
    saves += 1;
    lastChange = answer.undo;
    for (const { id, label, state } of decisions) grid.update(id, { state: state ?? "person", label: label ?? null });
    grid.redraw();
  });
}

// Fetches the status, and the state of the images on the screen, which another tab may have changed.
async function refresh() {
  const [savesBefore, loadsBefore, earlier] = [saves, loads, status];
  status = await get("/api/status");
  const wasDisconnected = Boolean(connectionProblem);
  connectionProblem = null;
  if (saves === savesBefore) lastChange = status.undo;
  showStatus(status, view, dismissedNews);
  dialogs.updateFinish(status);
  if (wasDisconnected) {
    shownVersion = null; // A server that has started again counts its versions anew.
    grid.reloadBrokenPictures();
  }
  const hasNewFindings = view.kind === "review" && earlier?.audit.is_running && !status.audit.is_running;
  if (needsLoading || hasNewFindings) return isLoading || loadView(view);

  const shown = grid.images();
  const lacksSuggestion = (image) => image.suggestion === null && !image.isBlind && isOpen(image);
  const { version } = status;
  if (!shown.length || (version === shownVersion && !shown.some(lacksSuggestion))) return;
  const fresh = await describe(shown.map(({ id }) => id));
  if (saves !== savesBefore || loads !== loadsBefore) return;
  shownVersion = version;
  const waiting = new Set(shown.filter(lacksSuggestion).map(({ id }) => id));
  // A suggestion that the user may have seen is never replaced.
  const arrived = fresh.filter(({ id, suggestion }) => waiting.has(id) && suggestion !== null);
  for (const { id, state, label } of fresh) grid.update(id, { state, label });
  for (const { id, suggestion } of arrived) grid.update(id, { suggestion });
  if (arrived.length && !grid.isTouched) showImages(shown);
}

// Shows a view: its own images, or else those that have the `ids`.
async function loadView(wanted, ids = null) {
  const load = ++loads;
  isLoading = true;
  byId("screen").setAttribute("aria-busy", "true");
  try {
    await sendChanges();
    const page = ids ? { images: await describe(ids), total: 0 } : await views.load(wanted, status);
    if (load !== loads) return;
    [view, total, needsLoading] = [wanted, page.total, false];
    scrollTo(0, 0);
    showImages(page.images);
  } finally {
    if (load === loads) {
      isLoading = false;
      byId("screen").setAttribute("aria-busy", "false");
    }
  }
}

// Sends a change of the classes or of many images, and then shows a view afresh.
async function change(path, body, nextView = view) {
  await sendChanges();
  const answer = await post(path, body);
  await refresh();
  if (nextView) await loadView(nextView);
  return answer;
}

// Drawing

function showImages(images) {
  const words = views.wordsOf(view);
  setText(byId("view-title"), words.title);
  const lacksSuggestions = view.kind === "next" && images.every(({ suggestion }) => suggestion === null);
  setText(byId("view-help"), lacksSuggestions ? "Give each image its class. Suggestions start once the model has learnt a little." : words.help);
  byId("screen").dataset.view = view.kind;
  showStatus(status, view, dismissedNews);
  const isUnchecked = view.kind === "review" && status.audit.findings === null;
  grid.show(views.groupsOf(view, images, status), isUnchecked ? "The labels have not been checked yet." : words.empty);
}

function showViewActions() {
  const controls = [];
  if (view.name !== undefined) {
    controls.push(view.kind === "class" ? button("Find more", "findMore") : button("Show the labelled", "browseClass", { value: view.name }));
    controls.push(button("Rename or merge", "rename"));
  }
  if (view.kind === "review") {
    controls.push(status.audit.is_running ? element("span", { class: "note" }, "Checking the labels…") : button("Check the labels", "audit"));
  }
  const offset = view.offset ?? 0;
  if (total > views.SCREEN_SIZE && view.kind !== "random") {
    controls.push(element("span", { class: "note" }, `${number(offset + 1)} to ${number(Math.min(offset + views.SCREEN_SIZE, total))} of ${number(total)}`));
    if (offset) controls.push(button("Previous", "previousPage", { key: "P" }));
    if (offset + views.SCREEN_SIZE < total) controls.push(button("Next", "nextPage", { key: "N" }));
  }
  fill(byId("view-actions"), ...controls);
}

function showControls() {
  const unsent = outbox.unsent().size;
  const kept = unsent ? ` Your decisions about ${counted(unsent, "image")} are kept in this browser until then.` : " Nothing is lost.";
  byId("offline").hidden = !connectionProblem;
  setText(byId("offline"), connectionProblem ? connectionProblem + kept : "");
  setText(byId("saving"), unsent ? (connectionProblem ? `${number(unsent)} not saved` : "Saving…") : "✓ All saved");
  byId("saving").classList.toggle("unsent", Boolean(unsent && connectionProblem));
  byId("undo").disabled = !(lastChange || unsent);
  byId("undo").title = lastChange ? `Undo ${lastChange.description}` : "";
  if (!status) return;
  const count = confirmations().length;
  const confirmText = view.kind === "review" ? `Keep ${counted(count, "label")}` : `Confirm ${number(count)}`;
  setText(byId("confirm").firstElementChild, count ? confirmText : "Go on");
  byId("clear").hidden = grid.targets().every((image) => grid.stateOf(image).state === "unlabelled");
  showViewActions();
  dialogs.updateViewer();
}

// Deciding

function decide(decisions) {
  if (!decisions.length) return;
  outbox.add(decisions);
  for (const { id } of decisions) grid.update(id, { isDecided: true });
  grid.redraw();
  attempt(sendChanges);
}

function decideAndAdvance(decisionOf) {
  decide(grid.targets().map((image) => ({ id: image.id, ...decisionOf(image) })));
  grid.advance();
}

// Returns the decisions that Enter would make, for the selection or else for all that is in view.
// A suspect label is kept only one at a time, or by selecting it.
function confirmations() {
  if (view.kind === "review") {
    return grid.targets().filter(needsReview).map((image) => ({ id: image.id, label: grid.stateOf(image).label }));
  }
  return (grid.hasSelection() ? grid.targets() : grid.seenImages()).flatMap((image) => {
    const { state, label } = grid.stateOf(image);
    const suggested = state === "model" ? label : image.suggestion;
    return isOpen(image) && suggested !== null && !image.isBlind ? [{ id: image.id, label: suggested }] : [];
  });
}

// Adds a tag to the targets, or removes it if they all have it. An open image starts from its suggestion.
function toggleTag(name) {
  const tagsOf = (image) => grid.asList(grid.stateOf(image).label ?? (isOpen(image) ? image.suggestion : null));
  const isRemoval = grid.targets().every((image) => tagsOf(image).includes(name));
  decide(grid.targets().map((image) => {
    const others = tagsOf(image).filter((tag) => tag !== name);
    return { id: image.id, label: isRemoval ? others : [...others, name] };
  }));
  grid.focus();
}

// Shows the images of a change that was undone, which may have been on the screen before this one.
async function showUndone(ids, haveNamesChanged) {
  for (const id of ids) grid.update(id, { isDecided: false });
  const isShown = (id) => grid.images().some((image) => image.id === id);
  const areAllShown = ids.length > 0 && ids.every(isShown) && !isLoading;
  if (areAllShown && !(haveNamesChanged && view.name)) return grid.moveToFirst(({ id }) => ids.includes(id));
  if (haveNamesChanged) return loadView({ kind: "next" });
  const wasOneScreen = view.kind === "next" && ids.length > 0 && ids.length <= views.SCREEN_SIZE;
  return loadView(view, wasOneScreen ? ids : null);
}

// Returns the offset of the next page. The images that were dealt with have left most views.
function nextOffset() {
  const staysListed = (image) => {
    const { state, label } = grid.stateOf(image);
    if (view.kind === "class") return state === "person" && grid.asList(label).includes(view.name);
    if (["skipped", "unusable", "model"].includes(view.kind)) return state === view.kind;
    return isOpen(image) || image.id === view.like;
  };
  return (view.offset ?? 0) + (view.kind === "review" ? views.SCREEN_SIZE : grid.images().filter(staysListed).length);
}

const actions = {
  give(name) {
    if (byId("picker").open) actions.close();
    if (status.has_tags) toggleTag(name);
    else decideAndAdvance(() => ({ label: name }));
  },
  noTag: () => status.has_tags && decideAndAdvance(() => ({ label: [] })),
  skip: () => decideAndAdvance(() => ({ state: "skipped" })),
  unusable: () => decideAndAdvance(() => ({ state: "unusable" })),
  clear: () => decideAndAdvance(() => ({ state: "unlabelled" })),
  accept() {
    if (grid.targets().some(({ suggestion }) => suggestion === null)) toast("There is no suggestion to accept.");
    else decideAndAdvance(({ suggestion }) => ({ label: suggestion }));
  },
  async confirm() {
    const wasSelection = grid.hasSelection();
    const decisions = confirmations();
    decide(decisions);
    if (wasSelection || (view.kind === "review" && decisions.length)) return grid.advance();
    if (view.kind === "review") {
      return grid.images().some(needsReview) ? grid.moveToFirst(needsReview) : loadView({ kind: "review" });
    }
    if (grid.showUnseen()) return;
    if (!["next", "random"].includes(view.kind)) return actions.nextPage();
    const left = grid.images().filter(isOpen).length;
    if (!left) return loadView(view);
    toast(`Label or skip the other ${counted(left, "image")} first.`);
    grid.moveToFirst(isOpen);
  },
  async undo() {
    if (connectionProblem && outbox.takeBackLast()) return toast("Your last unsaved change is undone.");
    await sendChanges();
    if (!lastChange) return toast("There is nothing to undo.");
    const { number: changeNumber, description } = lastChange;
    const namesBefore = String([status.has_tags, classNames()]);
    const { ids } = await change("/api/undo", { number: changeNumber }, null);
    await showUndone(ids, namesBefore !== String([status.has_tags, classNames()]));
    toast(`Undid ${description}.`);
  },

  openView: (kind) => loadView({ kind }),
  nextView() {
    const kinds = tabsOf(status).map(([kind]) => kind);
    return loadView({ kind: kinds[(kinds.indexOf(view.kind) + 1) % kinds.length] });
  },
  browseClass: (name) => loadView({ kind: "class", name }),
  browseOwnClass() {
    const image = grid.current();
    const [name] = image ? grid.asList(grid.stateOf(image).label ?? image.suggestion) : [];
    return name && actions.browseClass(name);
  },
  findMore: () => loadView({ kind: "likely", name: view.name }),
  similar: () => grid.current() && loadView({ kind: "similar", like: grid.current().id }),
  nextPage() {
    if (["next", "random"].includes(view.kind)) return;
    const isLast = (view.offset ?? 0) + views.SCREEN_SIZE >= total;
    return loadView(isLast ? { kind: "next" } : { ...view, offset: nextOffset() });
  },
  previousPage: () => view.offset && loadView({ ...view, offset: Math.max(view.offset - views.SCREEN_SIZE, 0) }),
  back: () => (grid.hasSelection() || view.kind === "next" ? grid.selectNone() : loadView({ kind: "next" })),

  rename() {
    const old = view.name;
    dialogs.openRenamer(old, classNames(), (typed) => attempt(async () => {
      await change("/api/rename", { old, new: typed }, null);
      actions.close();
      const names = classNames();
      await actions.browseClass(names.includes(typed) ? typed : names.find((name) => name.toLowerCase() === typed.toLowerCase()) ?? typed);
    }));
  },
  zeroShot: () => change("/api/zero_shot", {}, null),
  audit: () => change("/api/audit", {}, null),
  labelTheRest: () => change("/api/model_labels", { is_wanted: true }),
  removeModelLabels: () => change("/api/model_labels", { is_wanted: false }),
  dismissNews() {
    dismissedNews = status.news;
    showStatus(status, view, dismissedNews);
  },

  pick: () => grid.current() && dialogs.openPicker(classNames()),
  enlarge() {
    if (byId("viewer").open) actions.close();
    else if (grid.current()) dialogs.open("viewer");
  },
  previous: () => grid.moveBy(-1),
  following: () => grid.moveBy(1),
  help: () => dialogs.open("help"),
  async finish() {
    dialogs.open("finish");
    await change("/api/table", {}, null);
  },
  async copy() {
    getSelection().selectAllChildren(byId("command"));
    await navigator.clipboard?.writeText(status.command).catch(() => {});
  },
  close() {
    dialogs.openDialog()?.close();
    grid.focus();
  },
  toggle: grid.toggle,
  selectGroup: grid.selectGroup,
};

// Keys and clicks

const KEYS = {
  Enter: "confirm", " ": "toggle", Escape: "back", Delete: "clear", Backspace: "clear", "?": "help", "-": "noTag",
  a: "accept", b: "browseOwnClass", d: "finish", f: "enlarge", g: "selectGroup", l: "pick", m: "similar",
  n: "nextPage", p: "previousPage", s: "skip", v: "nextView", x: "unusable", z: "undo",
};
const VIEWER_ACTIONS = ["accept", "clear", "enlarge", "noTag", "skip", "undo", "unusable"];
const ARROWS = {
  ArrowLeft: (shift) => grid.moveBy(-1, shift),
  ArrowRight: (shift) => grid.moveBy(1, shift),
  ArrowUp: (shift) => grid.moveByRow(-1, shift),
  ArrowDown: (shift) => grid.moveByRow(1, shift),
};

// Returns what a key does now, or undefined if the browser should have the key.
function workFor(event) {
  const dialog = dialogs.openDialog();
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.target.matches("input:not([type=checkbox])") || event.altKey || (dialog && dialog.id !== "viewer")) return;
  if (event.ctrlKey || event.metaKey) return { a: grid.selectAll, z: actions.undo }[key];
  if (ARROWS[key]) return () => ARROWS[key](event.shiftKey);
  if ((key === "Enter" || key === " ") && event.target.matches("button, input")) return;
  // A key that is held down must not label one image after another.
  if (event.repeat) return KEYS[key] && (() => {});
  const digit = CLASS_KEYS.includes(key) || KEYS[key] ? key : event.code.replace("Digit", "");
  const name = digit.length === 1 ? classNames()[CLASS_KEYS.indexOf(digit)] : undefined;
  if (name !== undefined) return () => actions.give(name);
  if (!dialog || VIEWER_ACTIONS.includes(KEYS[key])) return actions[KEYS[key]];
}

document.addEventListener("keydown", (event) => {
  const work = status && workFor(event);
  if (!work) return;
  event.preventDefault();
  // A key must not act on images that the user has not seen.
  if (!isLoading || work === actions.undo) attempt(work);
});

document.addEventListener("click", (event) => {
  const control = event.target.closest("[data-action]");
  if (!control || !status || (isLoading && control.closest("#toolbar"))) return;
  // Otherwise Enter would press this button again, where the user means to confirm.
  if (event.detail && !control.closest("dialog")) control.blur();
  attempt(() => actions[control.dataset.action](control.dataset.value));
});

byId("screen").addEventListener("dblclick", (event) => event.target.closest(".image") && attempt(actions.enlarge));
for (const dialog of document.querySelectorAll("dialog")) dialog.addEventListener("close", grid.focus);

byId("add-class").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!byId("new-class").value.trim()) return grid.focus();
  attempt(async () => {
    await change("/api/classes", { names: [byId("new-class").value] }, null);
    byId("new-class").value = "";
    toast("Type another name, or press Enter to go back to the images.");
  });
});
byId("new-class").addEventListener("keydown", (event) => {
  event.stopPropagation();
  if (event.key === "Escape") grid.focus();
});
byId("has-tags").addEventListener("change", ({ target }) => attempt(() => change("/api/tags", { has_tags: target.checked })));

async function keepInStep() {
  await attempt(async () => {
    await sendChanges();
    await refresh();
  });
  setTimeout(keepInStep, POLL_MILLISECONDS);
}

grid.whenChanged(showControls);
keepInStep();
