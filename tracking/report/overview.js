// The tables and notes about whole runs.

const PHASE_COLOURS = ["#e9b44c", "#4c7fe0", "#3fb59a", "#9b82e8", "#dd5f6b"];

function table(headings, rows) {
  const row = (tag, cells) => element("tr", cells.map((cell) => element(tag, cell)));
  return element("div.card.table", element("table", row("th", headings), rows.map((cells) => row("td", cells))));
}

function showRuns(runs) {
  const metrics = ["reward", "eval_reward", "loss", "eval_loss"].filter((name) => runs.some((run) => run.curves.has(name)));
  const rows = runs.map((run) => {
    const box = Object.assign(element("input"), { type: "checkbox", checked: true, title: "Draw its curves" });
    box.onchange = () => {
      run.isDrawn = box.checked;
      drawCurves(runs);
    };
    return [
      element("label", box, runLabel(run)), element(`span.${run.state}`, run.state),
      `${count(run.step)} of ${count(run.steps)}`, run.method, run.model,
      ...metrics.map((name) => number(run.curves.get(name)?.last)),
    ];
  });
  byId("runs").append(table(["Run", "State", "Steps", "Method", "Model", ...metrics.map((name) => `Last ${name}`)], rows));
}

function showFindings(runs) {
  const notice = (kind, run, title, text) => element(`p.notice.${kind}`, runLabel(run), element("b", title), text);
  const notices = runs.flatMap((run) => [
    ...(run.error ? [notice("bad", run, "The run failed", run.error)] : []),
    ...run.findings.map(({ title, text }) => notice("finding", run, title, text)),
  ]);
  const ofTokens = runs.some((run) => run.curves.has("entropy")) ? "collapsing entropy, growing truncation, or " : "";
  const nothing = `No sign of ${ofTokens}an evaluation that is left behind. A trend takes 9 steps to show, and that of evaluations 3 of them.`;
  byId("findings").append(...(notices.length ? notices : [element("p.notice.quiet", nothing)]));
  const warnings = runs.flatMap((run) => run.warnings.map((text) => notice("quiet", run, "Warning", text)));
  if (warnings.length) {
    const heading = element("summary.faint", `The trainer's latest warnings (${warnings.length})`);
    byId("findings").append(element("details", heading, warnings));
  }
}

function showTime(runs) {
  const rows = runs.map((run) => {
    const parts = run.seconds.map(([, seconds]) => seconds), total = parts.reduce((a, b) => a + b);
    const bar = element("div.bar", parts.map((seconds, i) => {
      const part = element("div");
      Object.assign(part.style, { width: `${(100 * seconds) / (total || 1)}%`, background: PHASE_COLOURS[i] });
      return part;
    }));
    const cells = parts.map((seconds) => (seconds ? `${duration(seconds)} (${Math.round((100 * seconds) / total)}%)` : "–"));
    return [runLabel(run), bar, duration(total), ...cells];
  });
  const phases = runs[0].seconds.map(([label], i) => element("span", swatch(PHASE_COLOURS[i]), label));
  byId("time").append(table(["Run", "", "In steps", ...phases], rows));
}

function showRestarts(runs) {
  const rows = runs.flatMap((run) => run.restarts.map((restart) => [
    runLabel(run), count(restart.attempt), count(restart.step), count(restart.lost_steps),
    duration(restart.pause_seconds), restart.cause,
  ]));
  const headings = ["Run", "Attempt", "From step", "Steps rolled back", "Time without a step", "Cause"];
  byId("restarts").append(rows.length ? table(headings, rows) : element("p.faint", "There were none."));
}
