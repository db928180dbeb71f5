// Reads the summary, and fills the page.

async function main() {
  const { runs, written, most_bytes: mostBytes } = await unpack("summary");
  runs.forEach((run, i) => Object.assign(run, {
    colour: COLOURS[i] ?? `hsl(${(i * 137.5) % 360} 55% 50%)`,
    isDrawn: true,
    curves: new Map(run.curves.map((curve) => [curve.name, curve])),
    findings: run.findings.map(([title, text, metrics]) => ({ title, text, metrics })),
  }));
  document.title = `${runs.map((run) => run.name).join(", ")}: slurmrl report`;
  byId("written").textContent = `Written ${new Date(1000 * written).toLocaleString()}`;
  byId("smoothing").value = runs.some((run) => run.step > 200) ? 0.9 : 0.6;
  for (const id of ["smoothing", "metric", "all-metrics"]) byId(id).oninput = () => drawCurves(runs);
  for (const show of [showRuns, showFindings, drawCurves, showGallery, showTime, showRestarts]) show(runs);
  startBrowser(runs, mostBytes);
}

main().catch(showProblem);
