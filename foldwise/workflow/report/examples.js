// The errors in masks and in tags: their charts, and the worst examples.

const ENTITY_COLOURS = { found: "#9aa5b4", missed: "#339af0", spurious: "#fa5252" };

function drawHistogram(element, { histogram: { title, edges, counts }, experiment }) {
  const trace = {
    type: "bar", x: edges.slice(0, -1), y: counts, offset: 0, width: edges[1] - edges[0], customdata: edges.slice(1),
    marker: { color: colourOf(experiment), line: { color: "#fff", width: 1 } },
    hovertemplate: "<b>%{y:,}</b> rows<br>%{x:.3~g} to %{customdata:.3~g}<extra></extra>",
  };
  draw(element, [trace], { xaxis: axis(title), yaxis: axis("rows") });
}

function drawTypes(element, { types: { names, counts } }) {
  const traces = Object.entries(counts).map(([outcome, x]) => ({
    type: "bar", orientation: "h", name: outcome, x, marker: { color: ENTITY_COLOURS[outcome] },
    hovertemplate: `%{x:,} ${outcome}<extra></extra>`,
  }));
  draw(element, traces, { barmode: "stack", showlegend: true, xaxis: axis("entities"), yaxis: nameAxis("", names, downwards(names)) });
}

function legend(entries) {
  return make("p", { className: "hint legend" }, entries.map(([name, colour]) => make("span", {}, dot(colour), name)));
}

function caption(example, facts) {
  const details = [...facts, `fold ${example.fold}`].filter(Boolean).join(" · ");
  return make("figcaption", {}, make("strong", {}, example.id), " ", make("span", {}, details));
}

// A mask's picture is clear where it has nothing, and lies over the input.
function panel(title, input, layer) {
  const pictures = [input, layer].filter(Boolean).map((src) => make("img", { src, alt: title }));
  return make("div", { className: "panel" }, make("div", {}, pictures), title);
}

function showMasks(parent, { masks, colours, histogram }) {
  const classes = unique(masks.flatMap((mask) => mask.classes)).sort(compareCells).slice(0, 16);
  const several = classes.some((number) => number > 1);
  const ofClasses = classes.map((number) => [several ? `class ${number}` : "mask", colours.classes[(number - 1) % colours.classes.length]]);
  const ofErrors = Object.entries(colours.outcomes).filter(([outcome]) => several || outcome !== "wrong class");
  add(parent, "h3", {}, "The worst masks");
  add(parent, "p", { className: "hint" }, "The counts are of pixels, in the whole mask. Click one to enlarge it.");
  parent.append(legend([...ofClasses, ...ofErrors]));
  add(parent, "div", { className: "grid" }, masks.map((mask) => {
    const wrong = Object.entries(mask.pixels).filter(([outcome, pixels]) => pixels && outcome !== "right");
    const facts = [`${histogram.title} ${mask.score}`, ...wrong.map(([outcome, pixels]) => `${format(pixels)} ${outcome}`), mask.slice];
    const panels = ["true", "predicted", "errors"].map((title) => panel(title, mask.input, mask[title]));
    const onclick = (event) => event.currentTarget.classList.toggle("large");
    return make("figure", { className: "masks", onclick }, caption(mask, facts), make("div", { className: "panels" }, mask.input && panel("input", mask.input), panels));
  }));
}

function passage(title, pieces) {
  const parts = pieces.flatMap(([words, type, outcome]) =>
    [outcome ? make("mark", { className: outcome, title: outcome }, make("bdi", {}, words), make("small", {}, type)) : words, " "]);
  return [make("dt", {}, title), make("dd", { dir: "auto" }, parts)];
}

function showDocuments(parent, { documents }) {
  add(parent, "h3", {}, "The worst documents");
  parent.append(legend(Object.entries(ENTITY_COLOURS)));
  add(parent, "div", { className: "grid" }, documents.map((each) => make("figure", {},
    caption(each, [`${each.missed} missed`, `${each.spurious} spurious`]),
    make("dl", {}, passage("true", each.true), passage("predicted", each.predicted)))));
}

function showExamples(parent, view) {
  parent.replaceChildren();
  if (view.masks?.length) showMasks(parent, view);
  if (view.documents?.length) showDocuments(parent, view);
}
