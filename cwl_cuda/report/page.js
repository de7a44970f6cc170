// Adds search, sorting and zoom to the page, which can also be read without them.
"use strict";
const $ = (selector) => document.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Search: every word must be in the row. A word that ends in "/" is a whole sample's name.
const rows = all("#steps tbody tr").map((row) => ({
  row,
  name: row.cells[0].textContent,
  text: [...row.cells].map((cell) => cell.textContent).concat(row.title).join(" ").toLowerCase(),
}));
const bars = all(".bar");

function search() {
  const query = $("#search").value.toLowerCase().trim();
  const matches = (text) =>
    query.endsWith("/") ? text.startsWith(query) : query.split(/\s+/).every((w) => text.includes(w));
  const shown = new Set();
  for (const { row, name, text } of rows) {
    row.hidden = !matches(text);
    if (!row.hidden) shown.add(name);
  }
  for (const bar of bars) bar.classList.toggle("dim", !shown.has(bar.dataset.step));
  $("#found").textContent = `${shown.size} of ${rows.length} shown`;
}

$("#search").addEventListener("input", search);
$("#samples tbody")?.addEventListener("click", (event) => {
  $("#search").value = `${event.target.closest("tr").cells[0].textContent}/`;
  search();
  $("#search").scrollIntoView();
});

// Sorting: figures by their values, names with their numbers in order, and "-" always last.
const UNITS = { s: 1, min: 60, h: 3600 };
const collator = new Intl.Collator(undefined, { numeric: true });

function figureOf(text) {
  const match = /^([\d.]+) ?(s|min|h|Wh|%)?\*?$/.exec(text);
  return match ? match[1] * (UNITS[match[2]] ?? 1) : NaN;
}

function sortBy(heading) {
  const table = heading.closest("table");
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of all("th", table)) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const keyed = [...table.tBodies[0].rows].map((row) => {
    const text = row.cells[heading.cellIndex].textContent;
    return { row, text, figure: figureOf(text), missing: text === "-" };
  });
  keyed.sort((a, b) =>
    a.missing - b.missing || sign * (a.figure - b.figure || collator.compare(a.text, b.text)));
  table.tBodies[0].replaceChildren();
  for (const { row } of keyed) table.tBodies[0].append(row);
}

for (const heading of all("th")) heading.addEventListener("click", () => sortBy(heading));

// Zoom: the bars are placed in percent, so making their picture wider stretches only time.
const MOST_ZOOM = 4096;
const viewport = $("#viewport");
let zoom = 1;

function drawAxis() {
  const span = Number($("#bars").dataset.seconds);
  const visible = span / zoom;
  const [unit, name] = visible > 14400 ? [3600, "h"] : visible > 300 ? [60, "min"] : [1, "s"];
  const rough = visible / unit / 10;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
  const start = (viewport.scrollLeft / viewport.scrollWidth) * span;
  const [line, label] = $("#axis").children;
  const marks = [];
  for (let n = Math.floor(start / unit / step); n * step * unit <= start + visible; n++) {
    const x = `${((n * step * unit) / span) * 100}%`;
    const mark = [line.cloneNode(), label.cloneNode()];
    for (const attribute of ["x1", "x2"]) mark[0].setAttribute(attribute, x);
    mark[1].setAttribute("x", x);
    mark[1].textContent = `${Number((n * step).toPrecision(9))} ${name}`;
    marks.push(...mark);
  }
  $("#axis").replaceChildren(...marks);
}

function zoomBy(factor, anchor = viewport.clientWidth / 2) {
  const moment = (viewport.scrollLeft + anchor) / viewport.scrollWidth;
  zoom = Math.min(Math.max(zoom * factor, 1), MOST_ZOOM);
  $("#bars").style.width = `${zoom * 100}%`;
  viewport.scrollLeft = moment * viewport.scrollWidth - anchor;
  drawAxis();
}

if (viewport) {
  $("#zoom-in").addEventListener("click", () => zoomBy(2));
  $("#zoom-out").addEventListener("click", () => zoomBy(0.5));
  $("#zoom-reset").addEventListener("click", () => zoomBy(0));
  viewport.addEventListener("scroll", drawAxis);
  viewport.addEventListener("wheel", (event) => {
    if (!(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    zoomBy(event.deltaY < 0 ? 1.25 : 0.8, event.clientX - viewport.getBoundingClientRect().left);
  }, { passive: false });
}

for (const control of all(".needs-script")) control.hidden = false;
search();
