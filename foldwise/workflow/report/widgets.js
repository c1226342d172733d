"use strict";
// Users' text enters the page only as text nodes, and Plotly only through `plain`.

const content = JSON.parse(document.getElementById("content").textContent);
const COLOURS = ["#2a66b3", "#dd6b20", "#2f9e63", "#c53050", "#805ad5", "#0e9aa7", "#b7951f", "#d560b0", "#7a5230", "#66758a"];
const BLUES = [[0, "#f3f7fc"], [1, "#1c4a87"]];
const GRID = "#e9edf2";

const colourAt = (index) => COLOURS[index % COLOURS.length];
const colourOf = (experiment) => colourAt(content.experiments.indexOf(experiment));
const unique = (values) => [...new Set(values)];
const sum = (values) => values.reduce((total, value) => total + value, 0);
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const label = (text, length = 24) => plain(text.length > length ? `${text.slice(0, length - 1)}…` : text);
const inOrder = new Intl.Collator("en", { numeric: true }).compare;

function format(value, digits = 5) {
  if (typeof value !== "number") return value ?? "";
  const whole = Number.isInteger(value) || Math.abs(value) >= Math.max(1e3, 10 ** (digits - 1));
  if (whole && Math.abs(value) < 1e15) return Math.round(value).toLocaleString("en");
  const rounded = Number(value.toPrecision(digits));
  return value && Math.abs(value) < 1e-4 ? rounded.toExponential() : String(rounded);
}

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

function add(parent, ...specification) {
  return parent.appendChild(make(...specification));
}

function section(id, title, hint) {
  const element = add(document.querySelector("main"), "section", { id }, make("h2", {}, title));
  if (hint) add(element, "p", { className: "hint" }, hint);
  add(document.querySelector("nav"), "button", { onclick: () => element.scrollIntoView() }, title);
  return element;
}

function dot(colour) {
  return make("span", { className: "dot", style: `background: ${colour}` });
}

function select(name, choices, chosen, changed) {
  const options = choices.map((choice) => make("option", { selected: choice === chosen }, choice));
  return make("select", { ariaLabel: name, onchange: (event) => changed(choices[event.target.selectedIndex]) }, options);
}

function compareCells(one, other) {
  const difference = Number(one) - Number(other);
  return Number.isNaN(difference) ? inOrder(one, other) : difference;
}

// A column has a `title` and a `value(row)`, and may have `show(row)`, `digits` and a `style`. Empty ones are left out.
function table(parent, columns, rows) {
  const empty = (value) => value == null || value === "";
  columns = columns.filter((column) => rows.some((row) => !empty(column.value(row))));
  const styles = columns.map((column) =>
    [column.style, rows.some((row) => typeof column.value(row) === "number") && "number"].filter(Boolean).join(" "));
  const lines = rows.map((row) => make("tr", {}, columns.map((column, index) => {
    const text = format(column.value(row), column.digits);
    return make("td", { className: styles[index], title: text }, column.show?.(row) ?? text);
  })));
  const body = make("tbody", {}, lines);
  const heads = columns.map((column, index) =>
    make("th", { className: styles[index], onclick: () => sortBy(index) }, make("button", {}, column.title)));

  function sortBy(index) {
    const sign = heads[index].ariaSort === "ascending" ? -1 : 1;
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[index].ariaSort = sign > 0 ? "ascending" : "descending";
    const cells = rows.map((row, place) => ({ value: columns[index].value(row), line: lines[place] }));
    cells.sort((a, b) => empty(a.value) || empty(b.value) ? empty(a.value) - empty(b.value) : sign * compareCells(a.value, b.value));
    body.append(...cells.map((cell) => cell.line));
  }
  add(parent, "div", { className: "table" }, make("table", {}, make("thead", {}, make("tr", {}, heads)), body));
}

const field = (title, key, more) => ({ title, value: (row) => row[key], ...more });
const experimentColumn = (key) => field("experiment", key, { show: (row) => [dot(colourOf(row[key])), row[key]] });

function axis(title, more) {
  const name = { text: plain(title), standoff: 8 };
  return { title: name, gridcolor: GRID, zeroline: false, automargin: true, exponentformat: "e", ...more };
}

// Names stand at 0, 1, 2..., so that none is taken for a number or a date, and two alike stay apart.
function nameAxis(title, names, more) {
  const ticks = { tickvals: names.map((_, index) => index), ticktext: names.map((name) => label(name, innerWidth < 600 ? 14 : 24)) };
  return axis(title, { ...ticks, showgrid: false, range: [-0.5, names.length - 0.5], ...more });
}

// A grid's cells have their widths only when all of them are there.
const later = (drawing) => queueMicrotask(drawing);

function chart(parent, height = 300) {
  return add(parent, "div", { className: "chart", style: `height: ${height}px` });
}

function draw(element, traces, layout) {
  const base = {
    margin: { l: 50, r: 12, t: 24, b: 40 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#3c4656" },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { align: "left" },
    legend: { orientation: "h", y: 0, yref: "container", yanchor: "bottom", traceorder: "normal" },
  };
  const buttons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  const config = { responsive: true, displaylogo: false, typesetMath: false, modeBarButtons: buttons };
  return Plotly.react(element, traces, { ...base, ...layout }, config);
}
