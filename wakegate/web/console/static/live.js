// Keeps what a page says true: it refreshes one that is marked `data-live`, and one that Back has brought out of a
// cache. Every page works without this.
const content = document.getElementById("content");
const [SOONEST_MS, LATEST_MS, NOTICE_MS] = [3000, 30_000, 20_000];

// `done` asks for the notice of a button. It belongs to this visit, and not to a reload, Back or a copied link.
const [arrival, address] = [location.href, new URL(location.href)];
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  history.replaceState(history.state, "", address);
}

// Replacing what someone is reading or using would close it, or take the focus away.
const isInUse = () =>
  document.hidden || !getSelection().isCollapsed || content.matches(":focus-within, :active") ||
  content.querySelector("details[open]") ||
  [...content.querySelectorAll("input")].some((input) => input.value !== input.defaultValue);

async function refresh() {
  const started = performance.now();
  try {
    if (isInUse()) return;
    const response = await fetch(started < NOTICE_MS ? arrival : location.href);
    if (response.redirected) return location.reload();
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = page.getElementById("content");
    // That its routine was deleted is an answer too.
    const isAnswer = fresh && response.status < 500;
    document.getElementById("stale").hidden = Boolean(isAnswer);
    if (!isAnswer || isInUse()) return;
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

addEventListener("pageshow", (event) => {
  const holdsDraft = content.querySelector("form[method=post] :is(textarea, input:not([type=hidden]))");
  if (event.persisted && !holdsDraft) location.replace(location.href.split("#")[0]);
});

plan(0);
