const status = document.getElementById("status");

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const main = response.ok && page.querySelector("main#aiordd");
  if (!main) throw new Error(`status ${response.status}`);
  const offsets = [...document.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  document.querySelector("main").replaceWith(main);
  main.querySelectorAll(".scroll").forEach((box, index) => (box.scrollLeft = offsets[index] ?? 0));
}

async function keepLive() {
  while ("live" in document.querySelector("main").dataset) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    // Replacing the page would undo a selection, and move the keyboard's focus.
    if (document.hidden || !getSelection().isCollapsed || document.querySelector("main :focus-visible")) {
      status.textContent = "paused";
      continue;
    }
    status.textContent = await refresh().then(() => "live", (error) => `not updating: ${error.message}`);
  }
  status.textContent = "";
}

keepLive();
