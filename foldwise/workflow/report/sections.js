// All sections but the curves, and their order.

const PHASES = ["data", "forward", "backward", "update", "evaluation", "saving"];
const MOST_NAMES = 20;
const better = (mode) => `${mode === "max" ? "higher" : "lower"} is better`;
const titleOf = (ranking) =>
  `${ranking.metric}${ranking.targets.length ? ` of ${ranking.targets.slice(0, 5).join(", ")}` : ""}${ranking.targets.length > 5 ? "…" : ""}, ${better(ranking.mode)}`;
const downwards = (names) => ({ range: [names.length - 0.5, -0.5] });

function showLeaderboards() {
  const parent = section("leaderboard", "Leaderboard", "Validation scores. The shaded columns are the options that differ. Click a heading to sort.");
  for (const ranking of content.rankings) {
    add(parent, "h3", {}, titleOf(ranking));
    table(parent, [
      field("#", "rank"), experimentColumn("name"),
      field("score", "score", { style: "strong", show: (row) => [row.leak && make("span", { className: "leak" }, "leak"), format(row.score)] }),
      field("gap", "gap", { digits: 2 }),
      field("95% interval", "low", { show: (row) => row.low == null ? "" : `${format(row.low, 2)} to ${format(row.high, 2)}` }),
      field("verdict", "state"), field("fold sd", "fold_std", { digits: 2 }), field("seed sd", "seed_std", { digits: 2 }),
      field("folds", "folds"), field("seeds", "seeds"), field("leaderboard", "leaderboard"),
      ...ranking.options.map((title, index) => ({ title, value: (row) => row.options[index], style: "option" })),
    ], ranking.rows);
    for (const row of ranking.rows.filter((row) => row.leak)) {
      add(parent, "p", { className: "hint leaked" }, `${row.name} has a leak, which allow_leak let through: ${row.leak}`);
    }
  }
}

function showFolds() {
  const scored = (ranking) => ranking.rows.filter((row) => row.by_fold.some(([, score]) => score != null)).slice(0, MOST_NAMES);
  const rankings = content.rankings.filter((ranking) => scored(ranking).length);
  if (!rankings.length) return;
  const grid = add(section("folds", "Folds"), "div", { className: "grid" });
  for (const ranking of rankings) {
    const rows = scored(ranking);
    const folds = unique(rows.flatMap((row) => row.by_fold.map(([fold]) => fold))).sort(compareCells);
    const traces = rows.map((row, place) => ({
      x: row.by_fold.map(([fold]) => folds.indexOf(fold) + (0.5 * (place + 0.5)) / rows.length - 0.25),
      y: row.by_fold.map(([, score]) => score),
      name: label(row.name), meta: plain(row.name), mode: "markers",
      marker: { size: 10, color: colourOf(row.name) },
      hovertemplate: "<b>%{y:.5~g}</b><br>%{meta}<extra></extra>",
    }));
    const cell = add(grid, "div", {}, make("h3", {}, `Score per fold: ${titleOf(ranking)}`));
    const xaxis = nameAxis("", folds.map((fold) => `fold ${fold}`));
    const element = chart(cell, 360);
    later(() => draw(element, traces, { xaxis, yaxis: axis(ranking.metric), showlegend: true }));
    if (ranking.correlation) showCorrelation(add(grid, "div"), ranking.correlation);
  }
}

function heatmap(element, names, z, cells, titles, range) {
  const trace = {
    type: "heatmap", z, ...range, colorscale: BLUES, showscale: false, hoverongaps: false,
    xgap: names.length > 30 ? 0 : 1, ygap: names.length > 30 ? 0 : 1,
    text: cells.map((row) => row.map((cell) => cell.text)),
    customdata: cells.map((row) => row.map((cell) => cell.hover)),
    texttemplate: names.length <= element.clientWidth / 32 ? "%{text}" : "",
    hovertemplate: "%{customdata}<extra></extra>",
  };
  const ticks = { showticklabels: names.length <= 30 };
  draw(element, [trace], { xaxis: nameAxis(titles[0], names, ticks), yaxis: nameAxis(titles[1], names, { ...ticks, ...downwards(names) }) });
}

function showCorrelation(cell, { names, values }) {
  add(cell, "h3", {}, "Correlation of errors: the lower, the more a blend can gain");
  const cells = values.map((row, one) => row.map((value, other) =>
    ({ text: value?.toFixed(2) ?? "", hover: `<b>${value}</b><br>${plain(names[one])}<br>${plain(names[other])}` })));
  const element = chart(cell, Math.max(360, 100 + 22 * names.length));
  later(() => heatmap(element, names, values, cells, ["", ""], { zmax: 1, zmin: Math.min(0.99, ...values.flat().filter((value) => value != null)) }));
}

function drawConfusion(element, { classes, cells }) {
  const counts = classes.map(() => classes.map(() => 0));
  for (const [truth, predicted, rows] of cells) counts[truth][predicted] = rows;
  const totals = counts.map(sum);
  const words = counts.map((row, truth) => row.map((rows, predicted) => ({
    text: rows ? String(rows) : "",
    hover: `<b>${rows}</b> of ${totals[truth]} rows<br>true: ${plain(classes[truth])}<br>predicted: ${plain(classes[predicted])}`,
  })));
  // The root lets rare mistakes show beside the diagonal.
  const shades = counts.map((row, truth) => row.map((rows) => Math.sqrt(rows / (totals[truth] || 1))));
  heatmap(element, classes, shades, words, ["predicted", "true"], { zmin: 0, zmax: 1 });
}

function drawScatter(element, view) {
  const known = view.true.filter((value) => value != null);
  const ends = [Math.min(...known), Math.max(...known)];
  draw(element, [
    { x: ends, y: ends, mode: "lines", line: { color: "#9aa5b4", width: 1, dash: "dash" }, hoverinfo: "skip" },
    {
      x: view.true, y: view.predicted, text: view.ids.map(plain), mode: "markers",
      marker: { size: 6, opacity: 0.55, color: colourOf(view.experiment) },
      hovertemplate: "%{text}<br>true %{x}<br>predicted %{y}<extra></extra>",
    },
  ], { xaxis: axis("true"), yaxis: axis("predicted") });
}

function chartOf(view) {
  if (view.classes) return ["Confusion matrix", drawConfusion];
  if (view.types) return ["Entities by type", drawTypes];
  if (view.histogram) return [`Each row's ${view.histogram.title}`, drawHistogram];
  return ["Predicted against true", drawScatter];
}

function showErrors() {
  const views = content.rankings.flatMap((ranking) => ranking.errors);
  if (!views.length) return;
  const parent = section("errors", "Errors");
  const names = views.map((view) => `${view.experiment}: ${view.target}`);
  if (views.length > 1) add(parent, "div", { className: "controls" }, select("experiment and target", names, names[0], show));
  const grid = add(parent, "div", { className: "grid" });
  const [left, right] = [add(grid, "div"), add(grid, "div")];
  const title = add(left, "h3");
  const element = chart(left, 430);
  const examples = add(parent, "div", { className: "examples" });
  function show(name) {
    const view = views[names.indexOf(name)];
    const [subject, drawChart] = chartOf(view);
    const sample = view.ids && view.ids.length < view.rows ? `the worst and a sample of ` : "";
    title.textContent = `${subject}, for ${sample}${format(view.rows)} rows`;
    drawChart(element, view);
    showExamples(examples, view);
    right.replaceChildren(make("h3", {}, "The worst rows"));
    table(right, view.columns.map((heading, index) => field(heading, index)), view.worst);
  }
  show(names[0]);
}

function drawTrials(element, sweep, x, xaxis, objective, more = []) {
  const trace = {
    x, y: objective.values, text: sweep.trials.map((trial) => `trial ${trial.number}`), mode: "markers",
    marker: { size: 8, opacity: 0.8, color: sweep.trials.map((trial) => COLOURS[Number(trial.best)]) },
    hovertemplate: "<b>%{y:.5~g}</b><br>%{text}<extra></extra>",
  };
  later(() => draw(element, [...more, trace], { xaxis, yaxis: axis(objective.name) }));
}

function showObjective(parent, sweep, objective) {
  const grid = add(parent, "div", { className: "grid" });
  const numbers = sweep.trials.map((trial) => trial.number);
  let best = null;
  const record = objective.values.map((value) => (best = value == null ? best : Math[objective.mode](value, best ?? value)));
  const soFar = { x: numbers, y: record, mode: "lines", line: { color: COLOURS[1], width: 1.5, shape: "hv" }, hoverinfo: "skip" };
  const course = add(grid, "div", {}, make("h3", {}, `${objective.name} by trial, ${better(objective.mode)}`));
  drawTrials(chart(course, 260), sweep, numbers, axis("trial"), objective, [soFar]);

  const cell = add(grid, "div", {}, make("h3", {}, "Which parameters matter"));
  const ranked = sweep.parameters.map((parameter, index) => ({ ...parameter, share: objective.importance?.[index] ?? 0 }));
  ranked.sort((a, b) => b.share - a.share);
  const complete = objective.values.filter((value) => value != null).length;
  if (objective.importance) {
    const names = ranked.map((parameter) => parameter.name);
    const bars = { type: "bar", orientation: "h", x: ranked.map((p) => p.share), marker: { color: COLOURS[0] }, hovertemplate: "%{x:.0%}<extra></extra>" };
    const xaxis = axis(`share of the effect, from ${complete} trials${complete < 20 ? " (rough)" : ""}`, { tickformat: ".0%" });
    const element = chart(cell, Math.max(260, 22 * names.length));
    later(() => draw(element, [bars], { xaxis, yaxis: nameAxis("", names, downwards(names)), bargap: 0.4 }));
  } else {
    add(cell, "p", { className: "hint" }, "This takes five complete trials whose scores differ.");
  }

  const small = add(parent, "div", { className: "grid small" });
  for (const { name, values } of complete ? ranked.slice(0, 8) : []) {
    const element = chart(add(small, "div"), 220);
    if (typeof values[0] === "number") {
      const [low, high] = [Math.min(...values), Math.max(...values)];
      const wide = low > 0 && high > 30 * low && values.filter((value) => value < high / 10).length > values.length / 3;
      drawTrials(element, sweep, values, axis(name, wide ? { type: "log", dtick: 1 } : {}), objective);
    } else {
      const choices = unique(values).sort(inOrder);
      drawTrials(element, sweep, values.map((value) => choices.indexOf(value)), nameAxis(name, choices, { showticklabels: choices.length <= 12 }), objective);
    }
  }
}

function showSweeps() {
  const parent = section("sweeps", "Sweeps", "Orange marks the best trials.");
  for (const sweep of content.sweeps) {
    const states = unique(sweep.trials.map((trial) => trial.state));
    const counts = states.map((state) => `${sweep.trials.filter((trial) => trial.state === state).length} ${state}`);
    add(parent, "h3", {}, `${sweep.name}: ${counts.join(", ") || "no trials yet"}`);
    sweep.objectives.forEach((objective) => showObjective(parent, sweep, objective));
    if (sweep.objectives.length > 1) {
      const [one, other] = sweep.objectives;
      add(parent, "h3", {}, `${other.name} against ${one.name}`);
      drawTrials(chart(parent), sweep, one.values, axis(one.name), other);
    }
    const byTrial = (style) => ({ name, values }) => ({ title: name, value: (trial) => values[sweep.trials.indexOf(trial)], style });
    table(parent, [
      field("trial", "number"), { title: "state", value: (trial) => (trial.best ? "best" : trial.state) },
      ...sweep.objectives.map(byTrial("strong")), ...sweep.parameters.map(byTrial("option")),
      field("seconds", "seconds"), field("message", "message"),
    ], sweep.trials);
  }
}

function showTime() {
  const rows = content.experiments.flatMap((name) => {
    const times = content.runs.filter((run) => run.experiment === name && run.time).map((run) => run.time);
    const known = (key) => times.map((time) => time[key]).filter((value) => value != null);
    const mean = (key) => (known(key).length ? sum(known(key)) / known(key).length : null);
    const peak = (key) => (known(key).length ? Math.max(...known(key)) : null);
    const seconds = PHASES.map(mean);
    return times.length ? [{ name, seconds, training: sum(seconds.slice(0, 4)), mean, peak }] : [];
  });
  if (!rows.length) return;
  const parent = section("time", "Time", "The mean of each experiment's runs.");
  const drawn = rows.slice(0, MOST_NAMES);
  const names = drawn.map((row) => row.name);
  const shades = ["#dd6b20", "#7fa8dc", "#2a66b3", "#183c6b", "#2f9e63", "#9aa5b4"];
  const traces = PHASES.map((phase, index) => ({
    type: "bar", orientation: "h", name: phase, marker: { color: shades[index] },
    x: drawn.map((row) => row.seconds[index]), customdata: drawn.map((row) => row.seconds[index] / sum(row.seconds)),
    hovertemplate: `${phase}: %{x:,.4~r} s, %{customdata:.0%}<extra></extra>`,
  }));
  const layout = { barmode: "stack", showlegend: true, xaxis: axis("seconds a run", { exponentformat: "SI" }), yaxis: nameAxis("", names, downwards(names)) };
  draw(chart(parent, (innerWidth < 600 ? 170 : 130) + 30 * names.length), traces, layout);
  const peak = (title, key) => ({ title, value: (row) => row.peak(key) && Math.round(row.peak(key)) });
  const slowLoader = (row) => row.seconds[0] >= 5 && row.seconds[0] >= 0.3 * row.training;
  table(parent, [
    experimentColumn("name"), { title: "seconds", value: (row) => sum(row.seconds), digits: 3 },
    { title: "samples/s", value: (row) => row.mean("samples") / row.training, digits: 4 },
    peak("batch", "effective_batch_size"), peak("trainable parameters", "trainable_parameters"),
    peak("peak memory, MB", "peak_memory_mb"), peak("peak GPU memory, MB", "peak_gpu_memory_mb"),
    { title: "GPU utilisation, %", value: (row) => row.mean("gpu_utilisation"), digits: 2 },
    { title: "bottleneck", value: (row) => (slowLoader(row) ? "the loader: see num_workers" : null) },
  ], rows);
}

const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
document.title = `${content.title}: report`;
document.querySelector("h1").textContent = content.title;
document.querySelector("header p").textContent =
  `${count(content.experiments.length, "experiment")}, ${count(content.runs.length, "run")}. Made ${content.made}.`;
if (content.runs.length) {
  showLeaderboards();
  showCurves();
  showFolds();
  showErrors();
}
if (content.sweeps.length) showSweeps();
showTime();
if (content.runs.length) showRuns();
if (content.notes.length) add(section("notes", "Notes"), "ul", {}, content.notes.map((note) => make("li", {}, note)));
