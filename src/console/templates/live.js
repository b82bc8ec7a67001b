// Keeps the part of a page that is marked data-live current. It outlasts any outage, and never disturbs its reader.

const INTERVAL_MS = 5000;
const PATIENCE_MS = 20000;
const CONTROLS = "a, button, summary";

/** @param {Element} part */
function isInUse(part) {
  const selection = getSelection();
  const isSelected = selection !== null && !selection.isCollapsed && part.contains(selection.anchorNode);
  return isSelected || part.querySelector("details[open], input:focus, :active") !== null;
}

/** @param {Element} control */
function nameOf(control) {
  return `${control.getAttribute("aria-label")} ${control.getAttribute("href")} ${control.textContent}`;
}

/**
 * @param {Element} part
 * @param {Element} fresh
 */
function replace(part, fresh) {
  const focused = part.contains(document.activeElement) ? document.activeElement : null;
  part.replaceWith(fresh);
  const successor = [...fresh.querySelectorAll(CONTROLS)].find((it) => focused && nameOf(it) === nameOf(focused));
  if (successor instanceof HTMLElement) successor.focus({ preventScroll: true });
}

/** @param {HTMLElement} part */
async function refresh(part) {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(response.statusText);
  // The page of a failure lacks the menu.
  if (part.dataset.live === "failed") return location.reload();
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("[data-live]");
  if (fresh && !isInUse(part)) replace(part, fresh);
}

for (let part; (part = document.querySelector("[data-live]")) instanceof HTMLElement; ) {
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  if (document.hidden) continue;
  const isCurrent = await refresh(part).then(() => true, () => part.dataset.live === "failed");
  document.getElementById("stale")?.toggleAttribute("hidden", isCurrent);
}
