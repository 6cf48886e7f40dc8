const TIMEOUT_MILLISECONDS = 120_000;
const REFUSALS = {
  unsure: {
    answer: "No answer: the model is not sure",
    explain: (guess) => `Its best guess is ${guess}, but it is not confident enough of that.`,
  },
  unfamiliar: {
    answer: "No answer: this photo is unfamiliar",
    explain: () => "It is unlike the photos that the model was trained on, so any guess would be unreliable.",
  },
};

const input = document.querySelector("input");
const banner = document.getElementById("server-down");
const unsent = new Map(); // from a card to its file, for the photos that wait for a retry
// Photos are sent one at a time, so that dropping many of them cannot fill the server's queue.
let lastRequest = Promise.resolve();

function showState(card, state, answer, explanation = "") {
  card.dataset.state = state;
  card.querySelector(".answer").textContent = answer;
  card.querySelector(".explanation").textContent = explanation;
}

function showPrediction(card, prediction) {
  const image = card.querySelector("img");
  const refusal = REFUSALS[prediction.decision];
  if (refusal) {
    showState(card, "refused", refusal.answer, refusal.explain(prediction.class_name ?? prediction.text));
  } else {
    const explanation = prediction.heatmap ? "Yellow marks the regions that support this answer." : "";
    showState(card, "answered", prediction.text, explanation);
  }
  // A refused photo has no answer to explain. It gets the heatmap only if the browser cannot show it.
  if (prediction.heatmap && (!refusal || image.hidden)) {
    image.alt = "The photo under its heatmap";
    image.src = prediction.heatmap;
  }
}

function keepForRetry(card, file, problem) {
  unsent.set(card, file);
  showState(card, "unsent", "No answer yet", "This photo is kept here until you try again.");
  banner.querySelector("p").textContent = problem;
  banner.hidden = false;
}

// Sends a photo to the server, and shows the outcome in its card.
async function send(card, file) {
  const form = new FormData();
  form.append("image", file);
  let response, body;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MILLISECONDS);
    response = await fetch("predict?explain=true", { method: "POST", body: form, signal });
    body = await response.text();
  } catch {
    response = null;
  }
  // A proxy answers 502 or 504 in place of a server that is down.
  if (!response || response.status === 502 || response.status === 504) {
    return keepForRetry(card, file, "The server is not answering. Check that “classifier serve” is still running, and then try again.");
  }
  if (response.status === 503) return keepForRetry(card, file, "The server is busy. Wait a moment, and then try again.");
  if (unsent.size === 0) {
    if (banner.contains(document.activeElement)) input.focus();
    banner.hidden = true;
  }
  let result;
  try {
    result = JSON.parse(body);
  } catch {
    result = { error: `The server's reply could not be read (status ${response.status}).` };
  }
  if (response.ok && Array.isArray(result)) showPrediction(card, result[0]);
  else showState(card, "failed", "This file could not be classified", result?.error);
}

function enqueue(card, request) {
  showState(card, "working", "Working…");
  lastRequest = lastRequest.then(request);
}

// Shows a photo in its card, if the browser can decode it. Resolves to a copy of the file in
// memory, which can still be sent after the original has moved, or to null if it cannot be read.
async function readPhoto(card, file) {
  const copy = await file.arrayBuffer().then(
    (bytes) => new File([bytes], file.name, { type: file.type }),
    () => null,
  );
  if (!copy) return null;
  const image = card.querySelector("img");
  image.addEventListener("load", () => (image.hidden = false));
  await new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => (image.src = reader.result);
    image.onload = image.onerror = reader.onerror = resolve;
    reader.readAsDataURL(copy);
  });
  return copy;
}

// Adds a card for each photo, and queues its request.
function addPhotos(files) {
  const cards = [...files].map((file) => {
    const card = document.querySelector("template").content.firstElementChild.cloneNode(true);
    card.querySelector(".name").textContent = file.name;
    enqueue(card, async () => {
      const copy = await readPhoto(card, file);
      if (copy) await send(card, copy);
      else showState(card, "failed", "This file could not be read", "If it is a folder, drop the photos that are in it.");
    });
    return card;
  });
  document.getElementById("answers").prepend(...cards);
}

document.getElementById("retry").addEventListener("click", () => {
  for (const [card, file] of unsent) enqueue(card, () => send(card, file));
  unsent.clear();
  banner.querySelector("p").textContent = "Trying again…";
});
input.addEventListener("change", () => {
  addPhotos(input.files);
  input.value = "";
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  addPhotos(event.dataTransfer.files);
});
