// One group: its prompt, and under it the completions side by side.

const MOST_MARKS = 200, TINY_PIXELS = 100;
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

// `pattern` is what was searched for, or null. It has one capturing group, so `split` keeps the hits.
function textBlock(text, pattern, kind = "div.text") {
  const pieces = pattern ? text.split(pattern) : [text];
  const marked = pieces.slice(0, 2 * MOST_MARKS).map((piece, i) => (i % 2 ? element("mark", piece) : piece));
  return element(kind, marked, pieces.slice(2 * MOST_MARKS).join(""));
}

function picture(kind, name) {
  const place = element("span.faint", `[${kind}]`);
  block(`image-${name}`).then((encoded) => {
    if (encoded === null) place.textContent = `[${kind} ${name} is not in this report]`;
    else place.replaceWith(imageOf(encoded, name));
  });
  return place;
}

function imageOf(encoded, name) {
  const image = element("img"), format = atob(encoded.slice(0, 8)).startsWith("RIFF") ? "webp" : "jpeg";
  image.onload = () => image.classList.toggle("tiny", image.naturalWidth < TINY_PIXELS);
  return Object.assign(image, { src: `data:image/${format};base64,${encoded}`, alt: name });
}

function messageView(message, pattern) {
  const content = message.content ?? [];
  const parts = (Array.isArray(content) ? content : [content]).map((part) => {
    if (["image", "video"].includes(part?.type)) return picture(part.type, part[part.type]);
    return textBlock(asText(part?.text ?? part), pattern);
  });
  const thought = message.reasoning_content ? textBlock(asText(message.reasoning_content), pattern, "div.text.thought") : null;
  const calls = (message.tool_calls ?? []).map((call) => {
    const { name, arguments: given } = call.function ?? call;
    return textBlock(`${name}(${asText(given ?? "")})`, pattern, "div.text.call");
  });
  const kind = message.role === "assistant" ? "div.message" : "div.message.given";
  return element(kind, element("div.role", message.role), thought, parts, calls);
}

// The messages before the model's first word. Episodes may each begin in their own way, so of
// theirs it is only those that all share.
function opening(group) {
  const [first, ...others] = group.samples.map((sample) => sample.conversation);
  if (!first) {
    const system = group.system ? [{ role: "system", content: group.system }] : [];
    return system.concat(Array.isArray(group.prompt) ? group.prompt : { role: "prompt", content: group.prompt });
  }
  const differs = (message, i) => others.some((other) => asText(other?.[i]) !== asText(message));
  const end = first.findIndex((message, i) => message.role === "assistant" || differs(message, i));
  return end < 0 ? first : first.slice(0, end);
}

function completionView(sample, prompt, mean, shared, pattern) {
  const views = (messages) => messages.map((message) => messageView(message, pattern));
  const side = Math.abs(sample.reward - mean) < 1e-9 ? "b" : sample.reward > mean ? "b.above" : "b.below";
  const scores = Object.entries({ ...sample.rewards, ...sample.details });
  if (sample.turn_rewards?.some(Boolean)) scores.push(["by turn", sample.turn_rewards.map(number).join(", ")]);
  const about = element(
    "div.about",
    element(side, `reward ${number(sample.reward)}`),
    scores.map(([name, value]) => element("span.faint", `${name} ${typeof value === "string" ? value : number(value)}`)),
    sample.truncated ? element("span.tag", sample.cut_by ? `cut off by ${sample.cut_by}` : "cut off") : null,
  );
  const body = sample.conversation ? views(sample.conversation.slice(shared)) : textBlock(sample.completion, pattern);
  const others = (sample.side_conversations ?? []).map(
    (messages) => element("details", element("summary.faint", "Another conversation"), views(messages)),
  );
  // The images that no message shows are what the policy has made.
  const messages = sample.images ? asText([prompt, sample.conversation, sample.side_conversations]) : "";
  const made = (sample.images ?? []).filter((name) => !messages.includes(name)).map((name) => picture("image", name));
  return element("div.completion", about, body, made, others);
}

// `matches` are the samples that passed the filters. They come first, and the others are dimmed.
function groupView({ group, matches }, pattern) {
  const mean = group.samples.reduce((sum, sample) => sum + sample.reward, 0) / group.samples.length;
  const messages = opening(group);
  const about = [`row ${group.row}`, group.data_set, `${group.samples.length} shown`, `mean reward ${number(mean)}`];
  const completions = [...new Set([...matches, ...group.samples])].map((sample) => {
    const view = completionView(sample, group.prompt, mean, messages.length, pattern);
    view.classList.toggle("unmatched", !matches.includes(sample));
    return view;
  });
  const answer = group.answer == null ? [] : [{ role: "reference answer", content: asText(group.answer) }];
  return element(
    "article.card.group",
    element("div.about", element("b", `Step ${count(group.step)}`), about.map((text) => element("span.faint", text))),
    element("div.prompt", [...messages, ...answer].map((message) => messageView(message, pattern))),
    element("div.completions", completions),
  );
}
