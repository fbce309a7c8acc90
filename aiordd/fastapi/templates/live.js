const main = document.querySelector("main");
const status = document.getElementById("status");
// A server may have several processes, and any of them may answer a new connection.
const TRIES = 50;
let pressed = false;

async function fetchPage(tries) {
  for (; ; tries--) {
    const headers = tries ? { "aiordd-process": main.dataset.live } : {};
    const response = await fetch(location.href, { headers, signal: AbortSignal.timeout(10000) });
    if (response.status === 204 && tries) continue;
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!page.querySelector("main#aiordd")) throw new Error(`status ${response.status}`);
    return page;
  }
}

function show(page) {
  const { isCollapsed, anchorNode, focusNode } = getSelection();
  const link = main.querySelector("a:hover") ?? main.querySelector("a:focus-visible");
  const top = link?.getBoundingClientRect().top;
  document.title = page.title;
  Idiomorph.morph(main, page.querySelector("main"), {
    callbacks: {
      // New text would move the ends of a selection.
      beforeNodeMorphed: (node) => isCollapsed || !(node instanceof Text && [anchorNode, focusNode].includes(node)),
      beforeAttributeUpdated: (name) => name !== "open",
    },
  });
  // Rows come and go above the link that someone is about to follow, which must stay where it is.
  if (link?.offsetParent) scrollBy(0, link.getBoundingClientRect().top - top);
}

async function keepLive() {
  for (let first = true; "live" in main.dataset; first = false) {
    const missing = "missing" in main.dataset;
    if (first) status.textContent = "live";
    if (!(first && missing)) await new Promise((resolve) => setTimeout(resolve, 1000));
    if (document.hidden) continue;
    try {
      const page = await fetchPage(missing && !first ? 1 : TRIES);
      if (!pressed) show(page);
      status.textContent = "live";
      document.body.classList.remove("stale");
    } catch (error) {
      status.textContent = `not updating: ${error.message}`;
      document.body.classList.add("stale");
    }
  }
  status.textContent = "";
}

// Job numbers start again with each process, so a job's address must name its own.
const canonical = document.querySelector("link[rel=canonical]");
if (canonical) history.replaceState(null, "", canonical.href + location.search + location.hash);

addEventListener("pointerdown", (event) => (pressed = event.button === 0));
// A move with no button down follows a release that the page did not see.
addEventListener("pointermove", (event) => (pressed &&= event.buttons > 0));
for (const end of ["pointerup", "pointercancel", "blur"]) addEventListener(end, () => (pressed = false));
keepLive();
