// Returns the ticked corrections as a map from path to [action, label]. An image may be on the page
// twice, and gets one row. If it is both excluded and relabelled, the exclusion wins.
function tickedCorrections() {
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

// Quotes a CSV cell. Text that starts like a formula gets an apostrophe, or a spreadsheet would run it.
function csvCell(text) {
  const isFormula = /^\s*[=+\-@]/.test(text) && !/^-\d+(\.\d+)?(e[-+]?\d+)?$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

document.addEventListener("input", (event) => {
  if (event.target.type === "text") event.target.closest("figure").querySelector(".relabel").checked = true;
  document.getElementById("ticked").textContent = `${tickedCorrections().size} ticked`;
});

document.getElementById("save").addEventListener("click", (event) => {
  const earlier = JSON.parse(event.target.dataset.earlier).map(([path, label]) => [
    path,
    label === null ? ["exclude", ""] : ["relabel", label],
  ]);
  // A new tick replaces an earlier correction of the same image.
  const rows = new Map([...earlier, ...tickedCorrections()]);
  const lines = [...rows].map(([path, correction]) => [path, ...correction].map(csvCell).join(","));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([["path,action,label", ...lines, ""].join("\n")], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
});
