// What all parts of the page share. A run's text enters the page only as text nodes.

const COLOURS = ["#2f6fed", "#e8710a", "#12a37f", "#c445b8", "#8a6bf2", "#d4a106", "#0ea5c9", "#e0475b"];
const byId = (id) => document.getElementById(id);
const isLoading = () => document.readyState === "loading";
const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

// `kind` is a tag with classes, as in "div.card". Children that are null or false are left out.
function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children.flat()) if (child != null && child !== false) node.append(child);
  return node;
}

function swatch(colour) {
  const node = element("span.swatch");
  node.style.background = colour;
  return node;
}

const runLabel = (run) => element("span", swatch(run.colour), element("bdi", run.name));
const count = (value) => value.toLocaleString("en");

function number(value) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size >= 1e6 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(3)).toExponential();
  return size >= 1000 ? count(Math.round(value)) : String(Number(value.toPrecision(3)));
}

function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// The base64 in a block of data, or null if there is none. A large file is shown while it loads,
// so this waits until the parser has passed the block's end.
async function block(name) {
  while (isLoading() && !byId(name)?.nextSibling) await pause(10);
  return byId(name)?.textContent ?? null;
}

function fromBase64(encoded) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(encoded); // only in recent browsers
  const letters = atob(encoded), bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  return bytes;
}

async function unpack(name) {
  const encoded = await block(name);
  if (encoded === null) throw new Error("the file is cut short");
  const stream = new Response(fromBase64(encoded)).body.pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

function showProblem(error) {
  byId("problem").textContent = `A part of this report cannot be shown: ${error.message}`;
  byId("problem").hidden = false;
}
