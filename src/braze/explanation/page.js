"use strict";
// Text from the program reaches the page only through `append` and `textContent`, which never parse it.
const report = JSON.parse(document.getElementById("data").textContent);
const steps = report.steps;
const byId = (id) => document.getElementById(id);
const MOST_NEIGHBOURS = 8;
const WORDY = ["step", "scope", "source", "module"];

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(bytes || 1) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB"][power]}`;
}
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0) || 1;
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const link = (number) => html("a", { href: `#${number}` }, `#${number}`);

for (const step of steps) step.readers = [];
for (const step of steps) for (const [from, type] of step.reads) steps[from].readers.push([step.number, type]);

// The overview: three bands whose x is the number of the step, and whose y runs from -1 to 0.

const arc = (from, to) => `M${from + 0.5} 0Q${(from + to + 1) / 2} ${-2 * Math.sqrt((to - from) / steps.length)} ${to + 0.5} 0`;
const chosenArcs = svg("path", { class: "chosen" });
const cursors = [];
const blocks = [];

function drawOverview() {
  const arcs = steps.flatMap((step) => step.reads.map(([from]) => arc(from, step.number)));
  byId("arcs").append(svg("path", { d: arcs.join("") }), chosenArcs);

  const timed = report.seconds !== null;
  const leaves = steps.filter((step) => step.kind !== "loop" && step.kind !== "branch");
  const amount = (step) => (timed ? step.seconds || 0 : step.bytes);
  const most = largest(leaves.map(amount));
  byId("bars-label").textContent = timed ? "Time" : "Bytes";
  for (const step of leaves) {
    const height = Math.max(amount(step) / most, 0.02);
    const title = svg("title", {}, `#${step.number} ${step.name}`);
    byId("bars").append(svg("rect", { class: step.kind, x: step.number + 0.05, y: -height, width: 0.9, height }, title));
  }

  const arena = report.memory.temporaries;
  byId("memory-label").textContent = `Temporaries\n${size(arena)}`;
  for (const [type, offset, bytes, first, last] of report.temporaries) {
    const place = { x: first, y: -(offset + bytes) / arena, width: last + 1 - first, height: bytes / arena };
    const block = svg("rect", place, svg("title", {}, `${type}, ${size(bytes)}, from #${first} to #${last}`));
    blocks.push({ block, bytes, first, last });
    byId("memory").append(block);
  }

  for (const band of document.querySelectorAll(".band svg")) {
    cursors.push(svg("path", { class: "cursor" }));
    filled(band, { viewBox: `0 -1 ${steps.length || 1} 1`, preserveAspectRatio: "none" }, cursors.slice(-1));
    band.onclick = (event) => {
      const box = band.getBoundingClientRect();
      location.hash = Math.floor(((event.clientX - box.left) / box.width) * steps.length);
    };
  }
}

// The table.

const FIGURES = { "#": "number", bytes: "bytes", registers: "registers", runs: "runs", time: "seconds", "of limit": "share" };
const columns = report.headings.map((_, index) => index).filter((index) => steps.some((step) => step.cells[index]));
const wordy = (index) => (WORDY.includes(report.headings[index]) ? { class: "words" } : {});

function sortBy(index, heading) {
  const figure = FIGURES[report.headings[index]];
  const descending = figure && figure !== "number";
  const byFigure = (a, b) => ((a[figure] ?? -1) - (b[figure] ?? -1)) * (descending ? -1 : 1);
  const byWords = (a, b) => a.cells[index].localeCompare(b.cells[index]);
  for (const step of steps.toSorted(figure ? byFigure : byWords)) byId("rows").append(step.row);
  document.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  byId("scroller").scrollTop = 0;
}

function drawTable() {
  for (const index of columns) {
    const heading = html("th", wordy(index), html("button", {}, report.headings[index]));
    heading.onclick = () => sortBy(index, heading);
    byId("headings").append(heading);
  }
  for (const step of steps) {
    step.row = html("tr", { class: step.kind }, ...columns.map((index) => html("td", wordy(index), step.cells[index])));
    step.row.cells[1].style.paddingLeft = `${7 + 14 * step.depth}px`;
    step.row.onclick = () => (location.hash = step.number);
    step.words = [step.name, step.kind, step.scope, step.sources, step.module, step.outputs, step.stops].join(" ").toLowerCase();
    byId("rows").append(step.row);
  }
  byId("filter").oninput = ({ target }) => {
    for (const step of steps) step.row.hidden = !step.words.includes(target.value.toLowerCase());
  };
}

// The chosen step, between those that it reads and those that read it.

function neighbourhood(step) {
  const [width, gap, pitch] = [170, 35, 38];
  const sides = [step.reads, [[step.number, step.outputs.join(" ")]], step.readers];
  const height = pitch * Math.min(MOST_NEIGHBOURS + 1, largest(sides.map((side) => side.length)));
  const graph = svg("svg", { id: "graph", viewBox: `-1 0 ${3 * width + 2 * gap + 2} ${height}` });
  sides.forEach((side, column) => {
    const shown = side.slice(0, MOST_NEIGHBOURS + 1);
    shown.forEach(([number, type], index) => {
      const [x, y] = [column * (width + gap), height / 2 + (index - (shown.length - 1) / 2) * pitch];
      if (column !== 1) {
        const [start, end] = column ? [x, x - gap] : [x + width, x + width + gap];
        const middle = (start + end) / 2;
        graph.append(svg("path", { d: `M${start} ${y}C${middle} ${y} ${middle} ${height / 2} ${end} ${height / 2}` }));
      }
      const isRest = index === MOST_NEIGHBOURS && side.length > shown.length;
      const name = isRest ? `${side.length - index} more` : `#${number} ${steps[number].name.replace(/^braze_/, "")}`;
      graph.append(
        svg("a", { href: `#${number}`, class: `${isRest ? "" : steps[number].kind} ${column === 1 ? "chosen" : ""}` },
          svg("rect", { x, y: y - 16, width, height: 32, rx: 4 }),
          svg("text", { x: x + 6, y: y - 3 }, clipped(name, 23)),
          svg("text", { x: x + 6, y: y + 10 }, isRest ? `from #${number} on` : clipped(type, 28))),
      );
    });
  });
  return graph;
}

function section(title, items) {
  return items.length ? [html("h3", {}, title), html("ul", {}, ...items.map((item) => html("li", {}, ...item)))] : [];
}

function code(title, text) {
  const details = html("details", {}, html("summary", {}, title));
  details.addEventListener("toggle", () => details.append(html("pre", {}, text)), { once: true });
  return text ? [details] : [];
}

function drawDetail(step) {
  const reasons = Map.groupBy(step.stops, ([reason]) => reason);
  const files = Map.groupBy(step.sources, (source) => source.replace(/\d+$/, ""));
  const others = (stops) => stops.flatMap(([, other]) => (other === null ? [] : [" ", link(other)]));
  const live = blocks.reduce((sum, { bytes, first, last }) => sum + bytes * (first <= step.number && step.number <= last), 0);
  const figures = [
    step.bytes && `${step.bytes.toLocaleString("en")} bytes read and written`,
    step.operations && `${step.operations.toLocaleString("en")} operations (${step.unit})`,
    step.spilled_bytes && `${step.spilled_bytes} bytes of registers spilled`,
    step.bound && `${Math.round(100 * step.share)}% of the limit that ${step.bound} sets`,
    `${size(live)} of temporaries in use`,
  ];
  byId("detail").replaceChildren(
    html("h2", {}, `#${step.number} ${step.name}`),
    html("p", {}, step.detail),
    neighbourhood(step),
    ...section("Why it stops here", [...reasons].map(([reason, stops]) => [reason, ...others(stops)])),
    ...section("Figures", figures.filter(Boolean).map((figure) => [figure])),
    ...section("Source", [...files].map(([file, lines]) => [file, lines.map((at) => at.slice(file.length)).join(", ")])),
    ...section("Module", step.module ? [[step.module]] : []),
    ...code("Tile IR", report.texts[step.ir]),
    ...code("PTX", report.texts[step.ptx]),
    ...code("IR of the whole program", report.ir),
  );
}

const chosenStep = () => steps[Number(location.hash.slice(1))] ?? steps[0];

function choose() {
  const step = chosenStep();
  if (!step) return;
  const number = step.number;
  for (const other of steps) other.row.classList.toggle("chosen", other === step);
  for (const { block, first, last } of blocks) block.classList.toggle("chosen", first === number || last === number);
  for (const cursor of cursors) cursor.setAttribute("d", `M${number + 0.5} 0V-1`);
  const arcs = [...step.reads.map(([from]) => arc(from, number)), ...step.readers.map(([to]) => arc(number, to))];
  chosenArcs.setAttribute("d", arcs.join(""));
  step.row.scrollIntoView({ block: "nearest" });
  drawDetail(step);
}

document.onkeydown = (event) => {
  const direction = { ArrowDown: "nextSibling", ArrowUp: "previousSibling" }[event.key];
  let row = direction && chosenStep()?.row[direction];
  while (row?.hidden) row = row[direction];
  if (row) {
    event.preventDefault();
    row.click();
  }
};
window.onhashchange = choose;

const [title, ...lines] = report.summary;
document.title = `${report.name}: Braze`;
byId("summary").append(html("h1", {}, title), ...lines.map((line) => html("p", {}, line)));
drawOverview();
drawTable();
choose();
