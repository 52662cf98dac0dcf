// Refreshes in place, which keeps the scroll position and the filter, and outlives a restart of the worker.
const REFRESH_MILLIS = 3000;
const PATIENCE_MILLIS = 5000;
const filter = document.getElementById("filter");

function applyFilter() {
  const wanted = filter.value.trim().toLowerCase();
  document.querySelector("table").classList.toggle("filtered", wanted !== "");
  for (const row of document.querySelectorAll("tbody tr")) row.hidden = !row.dataset.words.includes(wanted);
}

function isBeingCopied(part) {
  const selection = getSelection();
  return document.hasFocus() && !selection.isCollapsed && part.contains(selection.anchorNode);
}

async function refresh() {
  try {
    const answer = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MILLIS) });
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    for (const part of document.querySelectorAll("[data-live]")) {
      const { childNodes } = fresh.getElementById(part.id); // throws on a proxy's error page
      if (!isBeingCopied(part)) part.replaceChildren(...childNodes);
    }
    document.title = fresh.title;
    document.getElementById("silence").hidden = true;
    applyFilter();
  } catch {
    document.getElementById("silence").hidden = false;
  }
  setTimeout(refresh, REFRESH_MILLIS);
}

// The newer clipboard API is missing on plain http off loopback.
document.addEventListener("click", ({ target }) => {
  if (!target.matches(".command")) return;
  getSelection().selectAllChildren(target);
  if (!document.execCommand("copy")) return;
  target.classList.add("copied");
  getSelection().removeAllRanges();
});
filter.addEventListener("input", applyFilter);
setTimeout(refresh, REFRESH_MILLIS);
