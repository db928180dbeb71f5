// The evaluations' samples: each prompt through training, from the same noise.

function showGallery(runs) {
  const cell = (sample) => sample && [picture("image", sample.images[0]), element("div.faint", `reward ${number(sample.reward)}`)];
  for (const run of runs.filter(({ gallery }) => gallery.steps.length)) {
    const headings = ["Prompt", ...run.gallery.steps.map((step) => `Step ${count(step)}`)];
    const rows = run.gallery.prompts.map(({ row, prompt, samples }) => [
      [element("div.faint", `row ${row}`), textBlock(prompt, null)], ...samples.map(cell),
    ]);
    byId("gallery").append(element("div.heading", runLabel(run)), table(headings, rows));
    byId("gallery").hidden = byId("to-gallery").hidden = false;
  }
}
