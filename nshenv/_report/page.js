const table = document.getElementById("table");
const runs = [...table.tBodies];
const curves = new Map([...document.querySelectorAll("polyline")].map((line) => [line.dataset.run, line]));

function sortBy(header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  // A run with no value comes last either way.
  const rank = (run) => sign * (run.rows[0].cells[header.cellIndex].dataset.rank ?? sign * runs.length);
  table.append(...[...runs].sort((one, other) => rank(one) - rank(other)));
}

function toggle(run) {
  const isOpen = run.rows[1].hidden;
  run.rows[1].hidden = !isOpen;
  run.querySelector("button").ariaExpanded = isOpen;
  const curve = curves.get(run.dataset.run);
  curve?.classList.toggle("open", isOpen);
  curve?.parentNode.append(curve);
}

for (const header of table.tHead.rows[0].cells) header.onclick = () => sortBy(header);
for (const run of runs) run.rows[0].onclick = () => toggle(run);

document.getElementById("filter")?.addEventListener("input", (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  for (const run of runs) {
    const text = run.rows[0].textContent.toLowerCase();
    run.hidden = !words.every((word) => text.includes(word));
    curves.get(run.dataset.run)?.classList.toggle("gone", run.hidden);
  }
  const count = runs.filter((run) => !run.hidden).length;
  document.getElementById("count").textContent = `${count} of ${runs.length} runs`;
});
