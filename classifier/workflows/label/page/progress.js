// Draws all that comes from the server's status: the views, notices, classes and accuracy.

import { button, byId, counted, element, fill, number, percent, setText } from "./dom.js";

export const CLASS_KEYS = "1234567890";
const TRENDS = {
  rising: "More labels are still helping.",
  flat: "The newer half of your labels has not clearly helped. You may have enough.",
  unknown: "It is too early to tell whether more labels will help.",
};

export function showStatus(status, view, dismissedNews) {
  document.title = `Label ${status.data}`;
  setText(byId("title"), status.data);
  byId("title").title = status.data;
  showViews(status, view);
  showNotices(status, dismissedNews);
  showClasses(status, view);
  showAccuracy(status);
  const { images, pending, unreadable } = status.counts;
  const lines = [];
  if (pending) lines.push(`Analysing the images: ${number(images - pending)} of ${number(images)}. You can label meanwhile.`);
  if (unreadable) lines.push(`${counted(unreadable, "file")} cannot be read. The terminal has the names.`);
  setText(byId("analysing"), lines.join(" "));
}

// Returns the [kind, title, count] of each view that has a tab.
export function tabsOf({ counts, audit }) {
  const optional = [["skipped", "Skipped", counts.skipped], ["unusable", "Unusable", counts.unusable], ["model", "By the model", counts.model]];
  return [
    ["next", "Label", null],
    ["random", "Measure", null],
    ["review", "Review", audit.findings],
    ["unlabelled", "Unlabelled", counts.open - counts.model],
    ...optional.filter(([, , count]) => count),
  ];
}

function showViews(status, view) {
  fill(byId("views"), ...tabsOf(status).map(([kind, title, count]) => {
    const tab = button(title, "openView", { value: kind, "aria-current": kind === view.kind ? "page" : null });
    if (count) tab.append(element("span", { class: "count" }, number(count)));
    return tab;
  }));
}

function showNotices(status, dismissedNews) {
  const notice = (text, control = null, kind = "") => element("div", { class: `notice ${kind}` }, element("span", {}, text), control);
  const notices = status.problems.map((problem) => notice(problem, null, "problem"));
  const { is_running: isRunning, is_offered: isOffered, megabytes } = status.zero_shot;
  if (status.news && status.news !== dismissedNews) notices.push(notice(status.news, button("OK", "dismissNews")));
  if (!status.classes.length) {
    notices.push(notice("Start by naming what is in the outlined image. Each new name becomes a class.", button("Name it", "pick", { key: "L" })));
  } else if (isRunning) {
    notices.push(notice(megabytes ? "Downloading the model that reads class names. You can label meanwhile." : "Working out suggestions from the class names. You can label meanwhile."));
  } else if (isOffered) {
    const text = megabytes ? `Download ${megabytes} MB and suggest` : "Suggest";
    notices.push(notice("A model can make the first suggestions from the class names alone.", button(text, "zeroShot")));
  }
  fill(byId("notices"), ...notices);
}

function showClasses({ classes, counts, has_tags: hasTags }, view) {
  setText(byId("labelled"), `${number(counts.person)} of ${number(counts.images)} labelled`);
  const largest = Math.max(1, ...classes.map(({ count }) => count));
  fill(byId("classes"), ...classes.map(({ name, count }) => {
    const isCurrent = view.name === name;
    const link = button(name, "browseClass", { value: name, title: `Browse ${name}`, "aria-current": isCurrent ? "page" : null });
    link.append(element("meter", { value: count, max: largest, "aria-hidden": "true" }), element("b", {}, number(count)));
    return element("li", {}, link);
  }));
  byId("has-tags").checked = hasTags;
  const keyed = classes.slice(0, CLASS_KEYS.length);
  const classButtons = () => keyed.map(({ name }, index) => button(name, "give", { value: name, key: CLASS_KEYS[index], title: name }));
  fill(byId("viewer-classes"), ...classButtons());
  fill(byId("class-buttons"),
    ...classButtons(),
    hasTags ? button("No tag", "noTag", { key: "-" }) : null,
    button("By name…", "pick", { key: "L" }));
}

function showAccuracy({ accuracy, sample, curve, trend, has_tags: hasTags }) {
  const note = (text) => element("p", { class: "note" }, text);
  if (!accuracy) {
    fill(byId("accuracy"), note("Not known yet. Some random images are mixed in as you go, and ten of them give a first estimate. To get one now, or after you have added photos, label a screen in Measure."));
    return;
  }
  const [low, high] = accuracy.interval.map(percent);
  const measure = hasTags ? "All tags are right on" : "The model is right on";
  const skipped = sample.skipped ? ` ${counted(sample.skipped, "skipped image")} could not be counted.` : "";
  fill(byId("accuracy"),
    element("p", { class: "score" }, element("b", {}, percent(accuracy.value)), ` likely ${low} to ${high}`),
    note(`${measure} ${number(accuracy.correct)} of ${number(accuracy.examples)} random images that it has not learnt from.${skipped}`),
    curve.length > 1 ? drawCurve(curve) : null,
    element("p", { id: "trend" }, TRENDS[trend]));
}

// Plots the accuracy and its interval against the number of labels, which doubles at each point.
function drawCurve(curve) {
  const floor = Math.floor(4 * Math.min(0.75, ...curve.map(({ interval }) => interval[0]))) / 4;
  const x = (index) => (42 + (176 * index) / (curve.length - 1)).toFixed(1);
  const y = (share) => (72 - (64 * (share - floor)) / (1 - floor)).toFixed(1);
  const points = (pick) => curve.map((point, index) => `${x(index)} ${y(pick(point))}`);
  const band = [...points(({ interval }) => interval[1]), ...points(({ interval }) => interval[0]).reverse()];
  const description = curve.map(({ labels, value }) => `${percent(value)} from ${labels} labels`).join(", ");
  return element("svg", { viewBox: "0 0 236 102", role: "img", "aria-label": `The learning curve: ${description}` },
    ...[floor, 1].flatMap((share) => [
      element("path", { class: "rule", d: `M38 ${y(share)}H224` }),
      element("text", { x: 33, y: Number(y(share)) + 4, "text-anchor": "end" }, percent(share)),
    ]),
    element("path", { class: "band", d: `M${band.join("L")}Z` }),
    element("path", { class: "line", d: `M${points(({ value }) => value).join("L")}` }),
    ...curve.flatMap(({ labels, value }, index) => [
      element("circle", { cx: x(index), cy: y(value), r: 2.5 }),
      element("text", { x: x(index), y: 86, "text-anchor": "middle" }, number(labels)),
    ]),
    element("text", { x: 130, y: 99, "text-anchor": "middle" }, "labels learnt from"));
}
