// By path, since an image may be on the page twice. Leaving out comes before a new label.
function corrections() {
  const rows = new Map();
  for (const action of ["relabel", "exclude"]) {
    for (const box of document.querySelectorAll(`.${action}:checked`)) {
      const figure = box.closest("figure");
      const label = action === "relabel" ? figure.querySelector("[type=text]").value.trim() : "";
      rows.set(JSON.parse(figure.dataset.path), [action, label]);
    }
  }
  return rows;
}

// A spreadsheet would run text that starts like a formula.
function cell(text) {
  const isFormula = /^\s*[=+\-@]/.test(text) && !/^-\d+(\.\d+)?(e[-+]?\d+)?$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

document.addEventListener("input", (event) => {
  if (event.target.type === "text") event.target.closest("figure").querySelector(".relabel").checked = true;
  document.getElementById("ticked").textContent = `${corrections().size} ticked`;
});

document.getElementById("save").addEventListener("click", (event) => {
  const earlier = JSON.parse(event.target.dataset.earlier).map(([path, label]) => [
    path,
    label === null ? ["exclude", ""] : ["relabel", label],
  ]);
  // A new tick takes the place of an earlier row about the same image.
  const rows = new Map([...earlier, ...corrections()]);
  const lines = [...rows].map(([path, rest]) => [path, ...rest].map(cell).join(","));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([["path,action,label", ...lines, ""].join("\n")], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
});
