const input = document.querySelector("input");
// Photos are sent one at a time, so that dropping many of them cannot fill the server's queue.
let lastRequest = Promise.resolve();

// Sends a photo to the server, and shows the prediction or the error in its card.
async function showPrediction(file, card) {
  const text = card.querySelector("b");
  const image = card.querySelector("img");
  const form = new FormData();
  form.append("image", file);
  try {
    const response = await fetch("predict?explain=true", { method: "POST", body: form });
    const body = await response.json();
    if (!response.ok) throw new Error(body.error);
    const prediction = body[0];
    text.textContent = prediction.text;
    card.querySelector(".verdict").textContent = prediction.decision ?? "";
    image.onload = () => (image.hidden = false);
    image.alt = prediction.heatmap ? "The photo under its heatmap" : "The photo";
    if (prediction.heatmap) {
      image.src = prediction.heatmap;
    } else {
      const reader = new FileReader();
      reader.onload = () => (image.src = reader.result);
      reader.readAsDataURL(file);
    }
  } catch (error) {
    text.textContent = `No answer: ${error.message}`;
  }
}

// Adds a card for each photo, and queues its request.
function addPhotos(files) {
  const cards = [...files].map((file) => {
    const card = document.querySelector("template").content.firstElementChild.cloneNode(true);
    card.querySelector(".note").textContent = file.name;
    lastRequest = lastRequest.then(() => showPrediction(file, card));
    return card;
  });
  document.getElementById("answers").prepend(...cards);
}

input.addEventListener("change", () => {
  addPhotos(input.files);
  input.value = "";
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  addPhotos(event.dataTransfer.files);
});
