// The sample browser. It unpacks one chunk at a time, and only until a page is full.

const PAGE_GROUPS = 10;
const UNSEARCHED = ["role", "type", "id", "tool_call_id", "image", "images", "video", "cut_by"];
let latestSearch = 0;

function readFilters(runs) {
  const bound = (id, otherwise) => (byId(id).value === "" ? otherwise : byId(id).valueAsNumber);
  const run = runs[byId("run").selectedIndex];
  const literal = byId("text").value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return {
    run,
    pattern: literal ? new RegExp(`(${literal})`, "i") : null,
    first: bound("first-step", -Infinity),
    last: bound("last-step", Infinity),
    low: bound("min-reward", -Infinity),
    high: bound("max-reward", Infinity),
    dataSet: run.samples.data_sets[byId("data-set").selectedIndex - 1],
    only: byId("only").value,
    isNewestFirst: byId("order").value === "newest",
  };
}

function holds(value, pattern) {
  if (typeof value === "string") return pattern.test(value);
  if (typeof value !== "object" || value === null) return false;
  return Object.entries(value).some(([key, item]) => !UNSEARCHED.includes(key) && holds(item, pattern));
}

// The samples of a group that pass the filters.
function matching(group, { pattern, first, last, low, high, dataSet, only }) {
  const isFlat = group.samples.every((sample) => sample.reward === group.samples[0].reward);
  if (group.step < first || group.step > last || only === (isFlat ? "mixed" : "flat")) return [];
  if (dataSet !== undefined && group.data_set !== dataSet) return [];
  const isFound = !pattern || holds([group.system, group.prompt, group.answer], pattern);
  return group.samples.filter((sample) => sample.reward >= low && sample.reward <= high
    && (only !== "truncated" || sample.truncated) && (isFound || holds(sample, pattern)));
}

// Shows the page that begins at the last of `starts`, each of which is a chunk and a place in it.
async function showPage(filters, starts = [[0, 0]]) {
  const search = ++latestSearch, [firstChunk, firstPlace] = starts.at(-1);
  const ordered = (list) => (filters.isNewestFirst ? [...list].reverse() : list);
  const chunks = ordered(filters.run.samples.chunks.filter((c) => c.last >= filters.first && c.first <= filters.last));
  const found = [];
  let next = null;
  byId("groups").setAttribute("aria-busy", "true");
  for (let c = firstChunk; c < chunks.length && !next; c++) {
    byId("found").textContent = `Searching: ${Math.round((100 * c) / chunks.length)}%`;
    const groups = ordered(await unpack(chunks[c].name));
    if (search !== latestSearch) return;
    for (let place = c === firstChunk ? firstPlace : 0; place < groups.length && !next; place++) {
      const matches = matching(groups[place], filters);
      if (matches.length && found.length === PAGE_GROUPS) next = [c, place];
      else if (matches.length) found.push({ group: groups[place], matches });
    }
  }
  const before = (starts.length - 1) * PAGE_GROUPS, range = `Groups ${before + 1} to ${before + found.length}`;
  byId("found").textContent = !found.length ? "No samples were found." : next ? `${range}, and more follow` : range;
  byId("groups").replaceChildren(...found.map((each) => groupView(each, filters.pattern)));
  byId("groups").setAttribute("aria-busy", "false");
  const turnTo = (pages) => () => showPage(filters, pages).catch(showProblem);
  Object.assign(byId("previous"), { disabled: !before, onclick: turnTo(starts.slice(0, -1)) });
  Object.assign(byId("next"), { disabled: !next, onclick: turnTo([...starts, next]) });
}

function samplesNote(run, mostBytes) {
  const { logged, shown, damage } = run.samples;
  if (damage) return `Samples are missing, because the run is damaged: ${damage}`;
  if (run.is_offline) return `${run.method} generates nothing, so this run has no samples.`;
  if (!logged) return "This run has logged no samples. tracking.samples says how many a step keeps.";
  if (shown === logged) return "";
  return `Thinned: this report has ${count(shown)} of the run's ${count(logged)} samples, as evenly spaced whole groups, `
    + `to stay within ${number(mostBytes / 2 ** 20)} MiB of text. "dispatch_job samples" prints them all.`;
}

function startBrowser(runs, mostBytes) {
  const search = () => showPage(readFilters(runs)).catch(showProblem);
  const chooseRun = () => {
    const run = runs[byId("run").selectedIndex], note = samplesNote(run, mostBytes);
    byId("data-set").replaceChildren(...["All", ...run.samples.data_sets].map((name) => new Option(name)));
    Object.assign(byId("samples-note"), { textContent: note, hidden: !note });
  };
  byId("run").append(...runs.map((run) => new Option(run.name)));
  byId("run").oninput = chooseRun; // the event then rises to the filters
  byId("filters").oninput = search;
  chooseRun();
  search();
}
