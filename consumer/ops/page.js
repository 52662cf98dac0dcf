// Refreshes in place, which keeps the scroll position and the filter, and outlives a restart of the worker.
const REFRESH_MILLIS = 3000;
const PATIENCE_MILLIS = 5000;
const filter = document.getElementById("filter");

function applyFilter() {
  const wanted = filter.value.trim().toLowerCase();
  const rows = [...document.querySelectorAll("tbody")];
  document.querySelector(".sheet").classList.toggle("filtered", wanted !== "");
  for (const row of rows) row.hidden = !row.dataset.words.includes(wanted);
  document.getElementById("none").hidden = wanted === "" || rows.some((row) => !row.hidden);
}

// Touches only what differs, so a selection, the focus and an opened list all survive on what does not.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName || shown.nodeType === Node.TEXT_NODE) return shown.replaceWith(fresh);
  for (const name of shown.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const [old, wanted] = [[...shown.childNodes], [...fresh.childNodes]];
  wanted.forEach((child, index) => (old[index] ? patch(old[index], child) : shown.append(child)));
  for (const child of old.slice(wanted.length)) child.remove();
}

async function refresh() {
  try {
    const answer = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MILLIS) });
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    // A proxy's error page has no such parts, so this throws.
    for (const part of document.querySelectorAll("[data-live]")) patch(part, fresh.getElementById(part.id));
    document.title = fresh.title;
    document.getElementById("silence").hidden = true;
    applyFilter();
  } catch {
    document.title = "The worker is not answering \u00b7 witness-consumer";
    document.getElementById("silence").hidden = false;
  }
  setTimeout(refresh, REFRESH_MILLIS);
}

// The newer clipboard API is missing on plain http off loopback.
function copy(command) {
  getSelection().selectAllChildren(command);
  if (!document.execCommand("copy")) return;
  command.classList.add("copied");
  getSelection().removeAllRanges();
}

document.addEventListener("click", ({ target }) => target.matches(".command") && copy(target));
document.addEventListener("keydown", (event) => {
  if (!event.target.matches(".command") || !["Enter", " "].includes(event.key)) return;
  event.preventDefault();
  copy(event.target);
});
// The runbook has no filter, and nothing to refresh.
if (filter) {
  filter.addEventListener("input", applyFilter);
  setTimeout(refresh, REFRESH_MILLIS);
}
