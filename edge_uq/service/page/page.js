// Each picture has a card of its own, and all that a card shows comes from the one response to that picture.
// Text from outside is only ever set as textContent.

const MAX_CLASSES = 8;
const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.cloneNode(true);

let token = "";
// One picture is sent at a time, so that a dropped folder's worth does not overflow the service's queue.
let sending = Promise.resolve();

async function ask(path, options = {}) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("the service cannot be reached, or the file cannot be read");
  });
  if (response.status === 401) {
    byId("sign-in").hidden = false;
    throw new Error("the token is missing or wrong; enter it above");
  }
  const body = await response.json().catch(() => ({ error: `the service answered with status ${response.status}` }));
  if (!response.ok || body.error) throw new Error(body.error);
  return body;
}

async function showStatus() {
  try {
    const health = await ask("health");
    byId("sign-in").hidden = true;
    byId("status").textContent = `Model ${health.model} on ${health.backend} passed its self-test. No picture is kept.`;
  } catch (error) {
    byId("status").textContent = `Not ready: ${error.message}.`;
  }
}

function addCards(files) {
  const cards = [...files].map((file) => {
    const card = copyOf("card").firstElementChild;
    card.querySelector(".name").textContent = file.name;
    sending = sending.then(() => fill(card, file));
    return card;
  });
  byId("cards").prepend(...cards);
}

async function fill(card, file) {
  if (!card.isConnected) return;
  const note = card.querySelector(".note");
  try {
    const explained = await ask("explain", { method: "POST", body: file });
    note.replaceWith(answer(explained));
    card.dataset.verdict = explained.result.verdict;
  } catch (error) {
    note.textContent = `No answer: ${error.message}.`;
    note.classList.add("failed");
  }
}

function answer({ result, words, shown_png, heat_map, spread, scores }) {
  const view = copyOf("answer");
  const part = (selector) => view.querySelector(selector);
  part(".verdict").textContent = words.verdict;
  part(".answer").textContent = words.answer;
  for (const reason of words.reasons) part(".reasons").appendChild(document.createElement("li")).textContent = reason;

  part(".shown").src = `data:image/png;base64,${shown_png}`;
  part(".heat").src = `data:image/png;base64,${heat_map.png}`;
  part(".heat-title").textContent = `What drove the ${heat_map.target}`;
  part(".heat-caption").textContent = heat_map.caption;

  const likeliest = Object.entries(result.probabilities).sort((a, b) => b[1] - a[1]).slice(0, MAX_CLASSES);
  part(".probabilities tbody").append(...likeliest.map(([name, mean]) => probability(name, mean, spread[name])));

  const passing = scores.filter(({ score }) => score.passed).length;
  part("summary").textContent = `Each score beside its threshold: ${passing} of ${scores.length} pass`;
  for (const { score, texts } of scores) {
    const row = part(".scores tbody").insertRow();
    row.classList.toggle("failed", !score.passed);
    for (const text of [score.name, ...texts, score.passed ? "passes" : "fails"]) row.insertCell().textContent = text;
  }
  part(".trace").textContent =
    `Samples: ${result.samples}, method ${result.method}, seed ${result.seed}, calibration ${result.calibration}, ` +
    `bundle ${result.bundle_sha256.slice(0, 12)}, image ${result.image_sha256.slice(0, 12)}`;
  return view;
}

function probability(name, mean, [low, high]) {
  const row = copyOf("probability");
  row.querySelector("th").textContent = name;
  row.querySelector(".mean").style.width = `${100 * mean}%`;
  Object.assign(row.querySelector(".range").style, { left: `${100 * low}%`, width: `${100 * (high - low)}%` });
  // Rounding must not turn near-certainty into certainty.
  const percent = mean < 0.001 ? "< 0.1" : mean > 0.999 ? "> 99.9" : (100 * mean).toFixed(1);
  row.querySelector(".percent").textContent = `${percent}%`;
  return row;
}

document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  addCards(event.dataTransfer.files);
});
byId("files").addEventListener("change", (event) => {
  addCards(event.target.files);
  event.target.value = "";
});
byId("clear").addEventListener("click", () => byId("cards").replaceChildren());
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token = byId("token").value.trim();
  showStatus();
});
showStatus();
