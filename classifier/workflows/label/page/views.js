// Describes each view: its words, how its images are loaded, and how they are grouped.

import { counted } from "./dom.js";
import { asList } from "./grid.js";
import { get } from "./server.js";

export const SCREEN_SIZE = 24;

const VIEWS = {
  next: {
    title: () => "Label these next",
    help: "Correct the suggestions that are wrong, then confirm the rest.",
    empty: "There is no image left to label. Choose Finish to train a model.",
  },
  random: {
    title: () => "Measure the accuracy",
    help: "These images are picked at random, and have no suggestions that could sway you. More of them narrow the range of the accuracy.",
    empty: "There is no image left to label.",
  },
  review: {
    title: () => "Review possible problems",
    help: "For each image, press A to accept the other label, X to leave it out, or Enter to keep it as it is.",
    empty: "There is nothing to review.",
  },
  class: { title: ({ name }) => name, help: "The newest labels come first.", empty: "No image has this label yet." },
  likely: { title: ({ name }) => `Most likely to be ${name}`, help: "These have no label yet.", empty: "There is no image left to label." },
  similar: { title: () => "Images like the first one", help: "These have no label yet. The most similar come first." },
  unlabelled: { title: () => "All unlabelled images", help: "They are in the order of their names.", empty: "There is no image left to label." },
  skipped: { title: () => "Skipped images", help: "They are not trained on until you label them.", empty: "You have skipped no image." },
  unusable: { title: () => "Unusable images", help: "They are left out of the table. No file is deleted.", empty: "No image is marked as unusable." },
  model: { title: () => "Labelled by the model", help: "A label that you confirm becomes yours.", empty: "The model has labelled no image." },
};

export const wordsOf = (view) => ({ ...VIEWS[view.kind], title: VIEWS[view.kind].title(view) });

// Returns {images, total} for a view of {kind, name, like, offset}.
export async function load(view, status) {
  let page;
  if (view.kind === "next") {
    page = { images: await get("/api/next", { count: SCREEN_SIZE, wait: false }), total: 0 };
  } else {
    const { kind, ...query } = view;
    page = await get("/api/browse", { view: kind, count: SCREEN_SIZE, ...query });
  }
  // People tend to accept a suggestion, which would flatter the accuracy. Only at the very start,
  // when a whole screen is random, are such images shown with suggestions.
  const hidesSuggestions = view.kind === "random" || Boolean(status.accuracy) || page.images.some((image) => !image.is_random);
  for (const image of page.images) {
    image.isBlind = Boolean(image.is_random) && hidesSuggestions;
    if (image.isBlind) image.suggestion = null;
  }
  return page;
}

export function groupsOf(view, images, status) {
  if (!images.length) return [];
  if (view.kind === "review") return groupsOfFindings(images, status.has_tags);
  if (view.kind !== "next") return [{ title: "Images", images }];
  const groups = groupBy(images, (image) => JSON.stringify([image.isBlind, image.suggestion]));
  // The images that need a key each come first, where the cursor starts.
  const names = status.classes.map(({ name }) => name);
  const rank = ([{ isBlind, suggestion }]) => {
    if (suggestion === null) return isBlind ? -3 : -2;
    return names.indexOf(asList(suggestion)[0]);
  };
  return [...groups.values()].sort((a, b) => rank(a) - rank(b)).map((members) => {
    const [{ isBlind, suggestion }] = members;
    if (isBlind) return { title: "Your call", note: "these random ones measure the accuracy", images: members };
    if (suggestion === null) return { title: "No suggestion yet", images: members };
    return { title: asList(suggestion).join(", ") || "No tag", images: members };
  });
}

function groupsOfFindings(images, hasTags) {
  const isPair = ({ kind }) => kind === "duplicate" || kind === "leak";
  const groups = groupBy(images, ({ finding }) => `${finding.kind} ${finding.note} ${isPair(finding) ? finding.about : ""}`);
  return [...groups.values()].map((members) => {
    const { kind, note } = members[0].finding;
    if (kind === "label") {
      for (const image of members) image.suggestion = hasTags ? note.split(";").filter(Boolean) : note;
      return { title: `Looks like ${note || "no tag"}`, images: members };
    }
    if (kind === "duplicate") return { title: "The same photo", note, images: members };
    if (kind === "leak") return { title: `In both ${members.map(({ split }) => split).join(" and ")}`, note, images: members };
    const title = kind === "outlier" ? "Unlike the others" : `Too ${note}`.replace("Too blank", "Blank");
    return { title, note: counted(members.length, "image"), images: members };
  });
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.set(keyOf(item), [...(groups.get(keyOf(item)) ?? []), item]);
  return groups;
}
