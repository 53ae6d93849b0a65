// Keeps a page that is marked `data-live` up to date. Every page works without this.
const content = document.getElementById("content");
const [SOONEST_MS, LATEST_MS] = [3000, 30_000];

// Replacing what someone is reading or using would close it, or take the focus away.
const isInUse = () =>
  document.hidden || !getSelection().isCollapsed || content.matches(":focus-within, :active") ||
  content.querySelector("details[open]");

async function refresh() {
  const started = performance.now();
  try {
    if (isInUse()) return;
    const response = await fetch(location.href);
    if (response.redirected) return location.reload();
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = page.getElementById("content");
    document.getElementById("stale").hidden = response.ok;
    if (!response.ok || isInUse()) return;
    content.replaceChildren(...fresh.childNodes);
    content.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
  } catch {
    document.getElementById("stale").hidden = false;
  } finally {
    // The slower the page, the less often an open tab asks for it.
    plan(20 * (performance.now() - started));
  }
}

function plan(delay) {
  if (content.hasAttribute("data-live")) setTimeout(refresh, Math.min(Math.max(SOONEST_MS, delay), LATEST_MS));
}

plan(0);
