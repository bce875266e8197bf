"use strict";
// Text from the study reaches the page only through textContent, or escaped for plotly by figure.py.

const table = document.getElementById("trials");
const tip = document.getElementById("tip");

function draw() {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(name).trim();
  const figures = JSON.parse(document.getElementById("figures").textContent, (key, value) =>
    key === "color" ? colour(value) : value);
  const axis = {
    gridcolor: colour("--rule"), zeroline: false, automargin: true, exponentformat: "e",
    title: { standoff: 8, font: { size: 12 } },
  };
  const template = { layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11.5, color: colour("--quiet") },
    paper_bgcolor: "transparent", plot_bgcolor: "transparent", margin: { l: 8, r: 8, t: 8, b: 8 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" }, hovermode: "closest", xaxis: axis, yaxis: axis,
  } };
  const config = { responsive: true, displayModeBar: false, showTips: false };
  return Promise.all(Object.entries(figures).map(async ([id, { data, layout }]) => {
    const plot = document.getElementById(id);
    if (layout.height) plot.style.height = `${layout.height}px`;
    await Plotly.newPlot(plot, data, { ...layout, height: undefined, template }, config);
    plot.on("plotly_hover", showTip).on("plotly_unhover", () => (tip.hidden = true)).on("plotly_click", findTrial);
  }));
}

const rowOf = (point) => point.customdata && document.getElementById(`trial-${point.customdata[0]}`);

function showTip({ points: [point], event }) {
  const row = rowOf(point);
  if (!row) return;
  const [trial, step, score] = point.customdata;
  const titles = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  const values = [...row.cells].map((cell, column) => `${titles[column]}: ${cell.textContent}`).slice(4, -1);
  const outcome = score === "-" ? `${titles[2]} ${step}` : `${titles[3]} ${score} at ${titles[2]} ${step}`;
  tip.textContent = [`trial ${trial}, ${row.cells[1].textContent}`, outcome, ...values].join("\n");
  tip.hidden = false;
  const { clientX = 0, clientY = 0 } = event ?? {};
  tip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.max(0, Math.min(clientY + 14, innerHeight - tip.offsetHeight - 8))}px`;
}

function findTrial({ points: [point] }) {
  const row = rowOf(point);
  if (!row) return;
  table.querySelector(".found")?.classList.remove("found");
  row.classList.add("found");
  row.scrollIntoView({ block: "center" });
  tip.hidden = true;
}

function sortBy(heading) {
  const direction = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const words = new Intl.Collator(undefined, { numeric: true });
  const entries = [...table.tBodies[0].rows].map((row) => {
    const { dataset, textContent: text } = row.cells[heading.cellIndex];
    // Numbers come before words, and empty cells stay at the bottom, in either direction.
    return { row, text, number: Number(dataset.sort), rank: "sort" in dataset ? 0 : text === "-" ? 2 : 1 };
  });
  entries.sort((a, b) =>
    a.rank - b.rank || direction * (a.rank ? words.compare(a.text, b.text) : a.number - b.number));
  const sorted = document.createElement("tbody");
  for (const { row } of entries) sorted.append(row);
  table.tBodies[0].replaceWith(sorted);
}

table?.tHead.addEventListener("click", ({ target }) => target.closest("th") && sortBy(target.closest("th")));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw().then(() => (document.body.dataset.drawn = "true"));
