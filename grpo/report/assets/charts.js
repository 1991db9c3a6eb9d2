// The charts. Titles and legends are the page's own elements, since plotly reads tags in its text.
"use strict";

const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const BORDERS = { solid: "solid", dot: "dotted" };
const SHORTEST_SMOOTHED = 50; // points
const PLOT_OPTIONS = { displayModeBar: false, responsive: true, showTips: false };
const smoothing = document.getElementById("smooth");
const drawers = new Map(); // each plot's element, and the function that draws it

// For the labels that plotly shows on hovering.
function asPlotlyText(text) {
  return text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);
}

// plotly gives a constant a range of 1 each way, in which a share goes up to 2 and a learning rate looks like 0.
function rangeOfConstant(lines) {
  const [value, ...otherValues] = new Set(lines.flatMap((line) => line.curve.values).filter((each) => each !== null));
  if (value === undefined || otherValues.length) return {};
  const farEnd = value || 1;
  return { range: [-0.05 * farEnd, 1.08 * farEnd].toSorted((one, other) => one - other) };
}

function layoutFor(traces, fromZero) {
  const axis = { gridcolor: "#eceff3", zeroline: false, automargin: true, exponentformat: "e", ticklabelstandoff: 4 };
  const steps = traces.flatMap((trace) => [trace.x[0], trace.x.at(-1)]);
  const isShort = Math.max(...steps) - Math.min(...steps) < 8;
  return {
    margin: { l: 44, r: 8, t: 6, b: 34 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#5d6877" },
    showlegend: false,
    uirevision: "always", // so that the reader's zoom outlives a redraw
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    xaxis: { ...axis, title: { text: "step", standoff: 4 }, exponentformat: "none", ...(isShort && { dtick: 1 }) },
    yaxis: { ...axis, rangemode: fromZero ? "tozero" : "normal" },
  };
}

// A centred moving mean over about a twentieth of the curve.
function smoothed(values) {
  const reach = Math.ceil(values.length / 40);
  return values.map((value, place) => {
    const near = values.slice(Math.max(place - reach, 0), place + reach + 1).filter((each) => each !== null);
    return value === null ? null : near.reduce((sum, each) => sum + each) / near.length;
  });
}

// One run's lines differ by colour. With several runs, the colour is the run's, and its lines differ by their dashes.
function linesOf(chart) {
  const lines = [];
  report.runs.forEach((run, runNumber) => {
    chart.lines.forEach(({ metric, label }, number) => {
      if (!Object.hasOwn(run.curves, metric)) return;
      const isPlan = metric.startsWith("memory/planned");
      const labels = [hasSeveralRuns && run.name, !(hasSeveralRuns && chart.lines.length === 1 && label === "training") && label];
      const dashNumber = hasSeveralRuns ? number : Math.floor(number / 8);
      lines.push({
        metric,
        curve: run.curves[metric],
        label: labels.filter(Boolean).join(": "),
        color: colorOf(hasSeveralRuns ? runNumber : number),
        dash: isPlan ? "dash" : DASHES[dashNumber % DASHES.length],
        isShown: true,
      });
    });
  });
  return lines;
}

function tracesOf(line) {
  const { steps, values } = line.curve;
  const trace = {
    x: steps,
    y: values,
    name: asPlotlyText(line.label || line.metric),
    mode: steps.length <= 25 || values.includes(null) ? "lines+markers" : "lines",
    line: { color: line.color, dash: line.dash, width: 2 },
    marker: { size: steps.length <= 25 ? 5 : 2 },
  };
  const isExact = /^(memory\/|train\/lr$)/.test(line.metric);
  if (!smoothing.checked || steps.length < SHORTEST_SMOOTHED || isExact) return [trace];
  const faint = { ...trace, opacity: 0.3, line: { ...trace.line, width: 1 } };
  return [faint, { ...trace, y: smoothed(values), hoverinfo: "skip" }];
}

function legendEntry(line, draw) {
  const sample = element("i", "");
  sample.style.borderTopStyle = BORDERS[line.dash] ?? "dashed";
  sample.style.borderTopColor = line.color;
  const entry = element("button", "", sample, line.label, line.curve.values.includes(null) && " (gaps: not finite)");
  entry.title = line.metric;
  entry.ariaPressed = "true";
  entry.addEventListener("click", () => {
    line.isShown = !line.isShown;
    entry.ariaPressed = String(line.isShown);
    draw();
  });
  return entry;
}

function chartCard(chart, fromZero) {
  const plot = element("div", "plot");
  const lines = linesOf(chart);
  const draw = () => {
    const shown = lines.filter((line) => line.isShown);
    const traces = shown.flatMap(tracesOf);
    const layout = layoutFor(traces, fromZero);
    Object.assign(layout.yaxis, rangeOfConstant(shown));
    Plotly.react(plot, traces, layout, PLOT_OPTIONS);
  };
  drawers.set(plot, draw);
  const entries = lines.filter((line) => line.label).map((line) => legendEntry(line, draw));
  return element("div", "card chart", element("h3", "", chart.title), element("div", "legend", ...entries), plot);
}

// A phase has the same colour in every run.
const phaseMetrics = [...new Set(report.runs.flatMap((run) => run.phases.map((phase) => phase.metric)))];

function colorOfPhase(metric) {
  return colorOf(phaseMetrics.indexOf(metric));
}

function drawPhases(plot, run) {
  const isEvaluation = (phase) => phase.metric === "time/eval"; // on top, since only some steps have one
  const traces = run.phases.toSorted((one, other) => isEvaluation(one) - isEvaluation(other)).map(({ metric, label }) => {
    const { steps, values } = run.curves[metric];
    const color = colorOfPhase(metric);
    const shape =
      steps.length > 200
        ? { mode: "lines", stackgroup: "phases", fillcolor: color, line: { color, width: 0 } }
        : { type: "bar", marker: { color } };
    return { x: steps, y: values, name: asPlotlyText(label), ...shape };
  });
  const layout = { ...layoutFor(traces, true), barmode: "stack" };
  layout.yaxis.title = { text: "seconds" };
  Plotly.react(plot, traces, layout, PLOT_OPTIONS);
}

for (const grid of document.querySelectorAll("[data-charts]")) {
  const section = grid.dataset.charts;
  for (const chart of report.charts[section]) {
    grid.append(chartCard(chart, section === "memory" || section === "speed"));
  }
}
for (const swatch of document.querySelectorAll("[data-phase]")) {
  swatch.style.background = colorOfPhase(swatch.dataset.phase);
}
for (const plot of document.querySelectorAll("[data-phases-of]")) {
  drawers.set(plot, () => drawPhases(plot, report.runs[plot.dataset.phasesOf]));
}

// plotly takes a swipe for a drag, and zooms. A finger is for scrolling; a tap still reaches it, as a mouse event.
for (const plot of drawers.keys()) {
  plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
}

// There may be hundreds, so each is drawn when it comes near the window.
const undrawn = new Set(drawers.keys());

function drawOnce(plot) {
  if (undrawn.delete(plot)) drawers.get(plot)();
}

const observer = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => drawOnce(entry.target)),
  { rootMargin: "400px" },
);
undrawn.forEach((plot) => observer.observe(plot));
addEventListener("beforeprint", () => [...undrawn].filter((plot) => !plot.closest("details:not([open])")).forEach(drawOnce));
followControls(smoothing, () => drawers.forEach((draw, plot) => undrawn.has(plot) || draw()));
