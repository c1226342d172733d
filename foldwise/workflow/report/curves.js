// The curves, their toggles, and the table of runs.

const EXPERIMENTS_AT_FIRST = 5;
const MOST_RUNS_WITH_BANDS = 3;
const DASHES = ["solid", "dash", "dot", "dashdot"];

function epochAt(run, step) {
  const ends = [[0, 0], ...run.epoch_ends];
  if (ends.length < 2) return null;
  const next = ends.findIndex(([end], index) => index > 0 && end >= step);
  const [[from, before], [to, after]] = next < 0 ? ends.slice(-2) : ends.slice(next - 1, next + 1);
  return before + ((after - before) * (step - from)) / (to - from);
}

function tracesOf(run, key, view, withBand) {
  const curve = run.curves.find((candidate) => candidate.key === key);
  if (!curve) return [];
  const x = view.x === "epoch" ? curve.x.map((step) => epochAt(run, step)) : curve.x;
  const name = plain(`${run.experiment}, ${run.fold}, seed ${run.seed}`);
  const line = {
    x, y: curve.y, name, meta: name,
    mode: x.length > 30 ? "lines" : "lines+markers",
    line: { color: run.colour, width: x.length > 100 ? 1.1 : 1.6, dash: x.length > 100 ? "solid" : run.dash },
    marker: { size: 4 },
    customdata: curve.x.map((step, index) => [format(step), format(curve.low?.[index]), format(curve.high?.[index])]),
    hovertemplate: "<b>%{y:.5~g}</b> at step %{customdata[0]}<br>"
      + (curve.low ? "a mean of values from %{customdata[1]} to %{customdata[2]}<br>" : "") + "%{meta}<extra></extra>",
  };
  if (!withBand || !curve.low) return [line];
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return [{ ...edge, y: curve.low }, { ...edge, y: curve.high, fill: "tonexty", fillcolor: `${run.colour}26` }, line];
}

function showCurves() {
  const { runs, experiments } = content;
  const keys = unique(runs.flatMap((run) => run.curves.map((curve) => curve.key))).sort(inOrder);
  const going = runs.filter((run) => run.state.startsWith("running")).map((run) => run.experiment);
  const atFirst = [...(content.rankings[0]?.rows ?? []).slice(0, EXPERIMENTS_AT_FIRST).map((row) => row.name), ...going];
  const folds = unique(runs.map((run) => run.fold)).sort(inOrder);
  const groups = [
    { key: "experiment", values: experiments, on: new Set(atFirst), colour: experiments.length > 1 && colourOf },
    { key: "fold", values: folds, on: new Set(folds), colour: experiments.length < 2 && ((fold) => colourAt(folds.indexOf(fold))) },
    { key: "seed", values: unique(runs.map((run) => run.seed)).sort(compareCells), on: new Set(runs.map((run) => run.seed)) },
  ];
  const coloured = groups.find((group) => group.colour);
  for (const run of runs) {
    const seeds = runs.filter((other) => other.experiment === run.experiment && other.fold === run.fold);
    Object.assign(run, { colour: coloured.colour(run[coloured.key]), dash: DASHES[seeds.indexOf(run) % DASHES.length] });
    run.box = make("input", { type: "checkbox", ariaLabel: "show its curves", onchange: () => redraw() });
  }
  const choose = (some) => some.forEach((run) => (run.box.checked = groups.every((group) => group.on.has(run[group.key]))));
  choose(runs);

  const view = { x: "step", log: false, range: null };
  const panels = [];
  function redraw(some = panels) {
    const shown = runs.filter((run) => run.box.checked);
    for (const { element, key } of some) {
      const traces = shown.flatMap((run) => tracesOf(run, key, view, shown.length <= MOST_RUNS_WITH_BANDS));
      const xaxis = axis(view.x, { exponentformat: "SI", ...(view.range ? { range: [...view.range] } : { autorange: true }) });
      draw(element, traces, { xaxis, yaxis: axis("", { type: view.log ? "log" : "linear" }) });
    }
  }
  if (!keys.length) return;

  const parent = section("curves", "Curves", "Drag to zoom, and double-click to zoom out. Click a name to hide or show it.");
  const toggles = add(parent, "div", { className: "controls" });
  for (const group of groups.filter(({ values }) => values.length > 1)) {
    const chips = group.values.map((value) => {
      const chip = make("button", { className: "chip", ariaPressed: group.on.has(value) }, group.colour && dot(group.colour(value)), String(value));
      chip.onclick = () => {
        if (!group.on.delete(value)) group.on.add(value);
        chip.ariaPressed = group.on.has(value);
        choose(runs.filter((run) => run[group.key] === value));
        redraw();
      };
      return chip;
    });
    add(toggles, "div", { className: "chips" }, make("span", {}, group.key), chips);
  }
  const change = (values) => { Object.assign(view, values); redraw(); };
  if (runs.some((run) => run.epoch_ends.length)) {
    add(toggles, "label", {}, "by ", select("x axis", ["step", "epoch"], "step", (x) => change({ x, range: null })));
  }
  add(toggles, "label", {}, make("input", { type: "checkbox", onchange: (event) => change({ log: event.target.checked }) }), " log scale");

  const grid = add(parent, "div", { className: "grid" });
  const usual = ["val_score", "val_loss", "loss", "lr", "grad_norm", "epoch_loss"].filter((key) => keys.includes(key));
  for (const key of unique([...usual, ...keys]).slice(0, 4)) {
    const panel = { key };
    const cell = add(grid, "div", {}, select("curve", keys, key, (chosen) => { panel.key = chosen; redraw([panel]); }));
    panels.push(Object.assign(panel, { element: chart(cell, 250) }));
  }
  redraw();
  for (const panel of panels) {
    panel.element.on("plotly_relayout", (event) => {
      if (!Object.keys(event).some((name) => name.startsWith("xaxis."))) return;
      view.range = event["xaxis.autorange"] ? null : [...panel.element.layout.xaxis.range];
      redraw(panels.filter((other) => other !== panel));
    });
  }
}

function showRuns() {
  const parent = section("runs", "Runs", "A run that has not finished shows its latest evaluation. One that stopped was interrupted or crashed.");
  table(parent, [
    { title: "curves", value: (run) => String(run.box.checked), show: (run) => run.box },
    experimentColumn("experiment"), field("fold", "fold"), { title: "seed", value: (run) => String(run.seed) },
    field("state", "state"), field("steps", "step"), { title: "skipped", value: (run) => run.skipped || null },
    field("score", "score"), field("val_loss", "val_loss"),
  ], content.runs);
}
