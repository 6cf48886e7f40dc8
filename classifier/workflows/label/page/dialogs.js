// Fills and opens the dialogs.

import { button, byId, counted, fill, element, number, percent, setText } from "./dom.js";
import * as grid from "./grid.js";
import { pictureUrl } from "./server.js";

const MAX_CHOICES = 8;

export const openDialog = () => document.querySelector("dialog[open]");

// Shows an error in the open dialog. Returns false if that has no place for one.
export function showProblem(text) {
  const problem = openDialog()?.querySelector(".problem");
  if (!problem) return false;
  problem.textContent = text;
  problem.hidden = false;
  return true;
}

export function open(id) {
  const problem = byId(id).querySelector(".problem");
  if (problem) problem.hidden = true;
  byId(id).showModal();
}

export function updateViewer() {
  const image = grid.current();
  if (!byId("viewer").open || !image) return;
  const picture = byId("viewer").querySelector("img");
  const url = pictureUrl(image.id, "large");
  if (picture.getAttribute("src") !== url) picture.src = url;
  picture.alt = image.name;
  fill(byId("viewer").querySelector("p"), element("b", {}, grid.caption(image).text), " ", element("span", { class: "note" }, image.name));
}

// Lets the user choose among the names by typing a part of one, or type a new name.
export function openPicker(names) {
  const form = byId("picker").querySelector("form");
  const input = form.querySelector("input");
  const choices = form.querySelector(".choices");
  input.value = "";
  input.oninput = () => {
    const typed = input.value.trim();
    const place = (name) => (name.toLowerCase() === typed.toLowerCase() ? -0.5 : name.toLowerCase().indexOf(typed.toLowerCase()));
    const matches = names.filter((name) => place(name) !== -1).sort((a, b) => place(a) - place(b));
    const buttons = matches.slice(0, MAX_CHOICES).map((name) => button(name, "give", { value: name, title: name }));
    if (typed && !matches.some((name) => place(name) < 0)) {
      buttons.push(button(`New class: ${typed}`, "give", { value: typed, title: typed }));
    }
    if (typed) buttons[0].append(element("kbd", {}, "Enter"));
    choices.replaceChildren(...buttons);
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (input.value.trim()) choices.querySelector("button").click();
  };
  input.oninput();
  open("picker");
}

// Asks for a class's new name, and passes it to `rename`.
export function openRenamer(name, names, rename) {
  const form = byId("renamer").querySelector("form");
  const input = form.querySelector("input");
  const others = names.filter((other) => other !== name);
  setText(byId("renamer-title"), `Rename ${name}`);
  fill(byId("class-names"), ...others.map((value) => element("option", { value })));
  input.value = name;
  input.oninput = () => {
    const isMerge = others.some((other) => other.toLowerCase() === input.value.trim().toLowerCase());
    setText(form.querySelector(".primary"), isMerge ? "Merge" : "Rename");
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    rename(input.value.trim());
  };
  input.oninput();
  open("renamer");
  input.select();
}

export function updateFinish({ counts, destination, command, accuracy }) {
  const byModel = counts.model ? `, and ${number(counts.model)} from the model` : "";
  const summary = `${destination} has your labels of ${counted(counts.person, "image")}${byModel}.`;
  setText(byId("finish-summary"), counts.person ? summary : "You have not labelled any image yet.");
  setText(byId("command"), command);
  const quality = accuracy ? ` Expect about ${percent(1 - accuracy.value)} of those labels to be wrong.` : "";
  const pending = counts.pending ? ` It leaves out the ${counted(counts.pending, "image")} that it has yet to analyse.` : "";
  const offer = counts.model
    ? `Done: the model has labelled ${counted(counts.model, "image")}.`
    : `This is optional. The model can label the other ${counted(counts.open, "image")}.`;
  setText(byId("rest-summary"), `${offer}${quality}${pending} They are marked as the model's, and never count in a score.`);
  setText(byId("label-the-rest"), counts.model ? "Label them again" : "Label the rest");
  byId("label-the-rest").disabled = !counts.open;
  byId("remove-model-labels").hidden = !counts.model;
}
