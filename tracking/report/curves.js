// A chart for each metric, with a line for each run.

const MAIN_METRICS = [
  "reward", "eval_reward", "entropy", "truncated_share", "completion_length", "loss", "eval_loss",
  "accuracy", "eval_accuracy", "kl", "grad_norm", "step_seconds",
];
const PLOT = { width: 320, height: 150, left: 44, right: 308, top: 8, bottom: 130 };
const MOST_CHARTS = 120, MOST_DOTS = 30;

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Maps the range of `values` onto pixels, and has round ticks that are `finest` apart or more.
function axis(values, from, to, finest = 0) {
  let low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  if (high - low <= 1e-5 * Math.abs(high)) {
    const margin = finest || Math.abs(high) / 10 || 1;
    [low, high] = [low - margin, high + margin];
  }
  const rough = Math.max((high - low) / 5, finest), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const ticks = [];
  for (let i = Math.ceil(low / gap); i * gap <= high; i++) ticks.push(i * gap);
  return { ticks, pixel: (value) => from + ((value - low) / (high - low)) * (to - from) };
}

// An exponential moving average, corrected so that it does not begin at zero.
function smoothed(points, weight) {
  let sum = 0, total = 0;
  return points.map(([step, value]) => {
    [sum, total] = [sum * weight + value, total * weight + 1];
    return [step, sum / total];
  });
}

function chart(name, runs, smoothing) {
  const { width, height, left, right, top, bottom } = PLOT;
  const lines = runs.filter((run) => run.curves.has(name)).map((run) => ({ run, ...run.curves.get(name) }));
  const x = axis([0, ...runs.map((run) => run.step)], left, right, 1);
  const y = axis(lines.flatMap((line) => line.points.map((point) => point[1])), bottom, top);
  const svg = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": name });
  const upright = (at, more) => shape("line", { x1: at, x2: at, y1: top, y2: bottom, ...more });
  const path = (points) => `M${points.map(([s, v]) => `${x.pixel(s).toFixed(1)},${y.pixel(v).toFixed(1)}`).join("L")}`;
  for (const tick of y.ticks) {
    const at = y.pixel(tick);
    svg.append(shape("line", { class: "grid", x1: left, x2: right, y1: at, y2: at }));
    svg.append(shape("text", { x: left - 5, y: at + 3, "text-anchor": "end" }, number(tick)));
  }
  for (const tick of x.ticks) {
    svg.append(shape("text", { x: x.pixel(tick), y: height - 5, "text-anchor": "middle" }, count(tick)));
  }
  for (const { run, points } of lines) {
    const stroke = run.colour;
    for (const step of new Set(run.restarts.map((restart) => restart.step))) {
      if (step <= run.step) svg.append(upright(x.pixel(step), { class: "restart", stroke }));
    }
    const isSparse = points.length <= MOST_DOTS; // as evaluations are, which smoothing would delay
    if (!isSparse) svg.append(shape("path", { class: "raw", stroke, d: path(points) }));
    svg.append(shape("path", { class: "line", stroke, d: path(isSparse ? points : smoothed(points, smoothing)) }));
    for (const [step, value] of isSparse ? points : []) {
      svg.append(shape("circle", { cx: x.pixel(step), cy: y.pixel(value), r: 2, fill: stroke }));
    }
  }
  const figure = element("figure.card", element("figcaption", name), svg);
  figure.classList.toggle("flagged", runs.some((run) => run.findings.some((each) => each.metrics.includes(name))));
  addTip(figure, svg, upright(0, { class: "cursor", visibility: "hidden" }), lines, x);
  return figure;
}

// Under the pointer, each run's nearest value, without smoothing.
function addTip(figure, svg, cursor, lines, x) {
  const tip = element("div.card.tip");
  tip.hidden = true;
  figure.append(tip);
  svg.append(cursor);
  svg.onpointermove = (event) => {
    const box = svg.getBoundingClientRect(), share = (event.clientX - box.left) / box.width;
    const at = share * PLOT.width, distance = ([step]) => Math.abs(x.pixel(step) - at);
    tip.replaceChildren(...lines.map(({ run, points }) => {
      const [step, value] = points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      return element("div", swatch(run.colour), element("b", number(value)), ` at step ${count(step)}`);
    }));
    Object.assign(tip.style, share < 0.5 ? { left: "", right: "8px" } : { left: "8px", right: "" });
    cursor.setAttribute("transform", `translate(${at})`);
    cursor.setAttribute("visibility", "visible");
    tip.hidden = false;
  };
  svg.onpointerleave = () => {
    cursor.setAttribute("visibility", "hidden");
    tip.hidden = true;
  };
}

function drawCurves(allRuns) {
  const runs = allRuns.filter((run) => run.isDrawn), wanted = byId("metric").value.toLowerCase();
  const logged = new Set(runs.flatMap((run) => [...run.curves.keys()]));
  let names = MAIN_METRICS.filter((name) => logged.has(name));
  if (wanted || byId("all-metrics").checked) {
    names = [...new Set([...names, ...[...logged].sort()])].filter((name) => name.toLowerCase().includes(wanted));
  }
  const smoothing = byId("smoothing").valueAsNumber;
  byId("charts").replaceChildren(...names.slice(0, MOST_CHARTS).map((name) => chart(name, runs, smoothing)));
  const span = Math.max(1, ...runs.flatMap((run) => names.map((name) => run.curves.get(name)?.span ?? 1)));
  byId("curves-note").textContent = [
    !names.length && (logged.size ? "No metric has such a name." : "There are no metrics to draw."),
    names.length > MOST_CHARTS && `These are the first ${MOST_CHARTS} of ${count(names.length)} metrics.`,
    span > 1 && `A point is the mean of up to ${span} steps.`,
    runs.some((run) => run.restarts.length) && "Dashed lines mark restarts. Steps that were rolled back are left out.",
  ].filter(Boolean).join(" ");
}
