// Conveniences only: each link and form works without this.
"use strict";

const POLL_MS = 1500;
const shown = new WeakMap(); // each live part as it came, before the reader opened anything in it

async function fetchPage(url) {
  const reply = await fetch(url, { headers: { Accept: "text/html" } });
  if (!reply.ok || reply.redirected) throw new Error(`${url} answered ${reply.status}`);
  return new DOMParser().parseFromString(await reply.text(), "text/html");
}

function replaceLiveParts(page) {
  for (const part of document.querySelectorAll("[data-passing]")) {
    if (!page.getElementById(part.id)) part.remove();
  }
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (!fresh || fresh.innerHTML === (shown.get(part) ?? part.innerHTML)) continue;
    shown.set(part, fresh.innerHTML);
    const focused = part.contains(document.activeElement) && document.activeElement.getAttribute("href");
    part.replaceChildren(...fresh.childNodes);
    if (focused) part.querySelector(`[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }
}

// While a run is active, keep the parts marked data-live up to date.
async function follow() {
  let active = true;
  if (!document.hidden) {
    const page = await fetchPage(location.href).catch(() => null);
    document.getElementById("unreachable").hidden = page !== null;
    if (page) {
      active = "following" in page.body.dataset;
      replaceLiveParts(page);
    }
  }
  if (active) setTimeout(follow, POLL_MS);
}

// Evidence opens beside the matrix, so that the reader keeps their place.
async function openEvidence(event) {
  const link = event.target.closest("a[data-evidence]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  const page = await fetchPage(link.href).catch(() => null);
  if (!page) return location.assign(link.href);
  const panel = document.getElementById("panel");
  panel.querySelector(".flow").replaceChildren(...page.querySelector("main").childNodes);
  panel.showModal();
  panel.scrollTop = 0;
}

if ("following" in document.body.dataset) setTimeout(follow, POLL_MS);
document.addEventListener("click", openEvidence);
document.getElementById("panel")?.addEventListener("click", (event) => {
  if (event.target === event.currentTarget && event.offsetX < 0) event.currentTarget.close();
});
