"""Opens a page in a real browser, and checks its layout and its accessibility."""

import contextlib
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest

WIDTHS = (1280, 390)  # a laptop and a phone
FAILED_REQUEST = "Failed to load resource"  # Chromium logs this for a dead server or a 4xx or 5xx.

_FIND_MISFITS = """() => {
  const problems = [];
  const width = document.documentElement.clientWidth;
  if (document.documentElement.scrollWidth > width) problems.push("The page scrolls sideways.");
  const scrolls = (overflow) => overflow === "auto" || overflow === "scroll";
  const focusable = "a[href], button, input, select, textarea, summary, [tabindex='0']";

  function visit(element, isInScroller) {
    const style = getComputedStyle(element);
    if (style.display === "none" || element.matches(".visually-hidden")) return;
    const report = (problem) => problems.push(`${element.outerHTML.slice(0, 120)} ${problem}.`);
    const box = element.getBoundingClientRect();
    if (box.width && !isInScroller && (box.left < -1 || box.right > width + 1)) {
      report("is outside the window");
    }
    if (element.matches("svg, input, select, textarea")) return;
    const isTooWide = element.clientWidth > 0 && element.scrollWidth > element.clientWidth + 1;
    const isTooTall = element.clientHeight > 0 && element.scrollHeight > element.clientHeight + 1;
    const hasEllipsis = style.textOverflow === "ellipsis" || style.webkitLineClamp !== "none";
    const isShortened = hasEllipsis && element.closest("[title]") !== null;
    if ((isTooWide && scrolls(style.overflowX)) || (isTooTall && scrolls(style.overflowY))) {
      if (!element.matches(focusable) && !element.querySelector(focusable)) {
        report("scrolls, but not by keyboard");
      }
    } else if (isShortened) {
      return;
    } else if (isTooWide) {
      report("is narrower than its content");
    } else if (isTooTall && style.overflowY !== "visible") {
      report("cuts off the bottom of its content");
    }
    const isClosed = element.matches("details:not([open])");
    for (const child of isClosed ? element.querySelectorAll("summary") : element.children) {
      visit(child, isInScroller || scrolls(style.overflowX));
    }
  }

  visit(document.body, false);
  return problems.slice(0, 10);
}"""


@contextlib.contextmanager
def browser(path, tolerated=()):
    """Yields a tab that shows a file or a URL, and that has to log nothing and stay on its site.

    A console message is allowed if it contains one of the `tolerated` texts, such as
    `FAILED_REQUEST`. `tab.context.new_page()` opens a second tab with the same storage and checks.
    """
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    if "://" in str(path):
        url = path
        own = "{0.scheme}://{0.netloc}/".format(urlsplit(url))
    else:
        url = own = Path(path).resolve().as_uri()
    noise = []

    def check_message(message):
        if not any(text in message.text for text in tolerated):
            noise.append(message.text)

    def check_request(request):
        if not request.url.startswith(("data:", "blob:", own)):
            noise.append(request.url)

    with sync_playwright() as driver:
        context = driver.chromium.launch(executable_path=chromium, args=quiet).new_context()
        context.on("console", check_message)
        context.on("weberror", lambda failure: noise.append(failure.error))
        context.on("request", check_request)
        tab = context.new_page()
        tab.goto(url)
        yield tab
        assert noise == [], noise


def cells(tab, table):
    rows = tab.locator(f"#{table} tbody tr").all()
    return [row.locator("th, td").all_inner_texts() for row in rows]


def assert_fits(tab):
    """Asserts that nothing overflows or is clipped at the tab's current size.

    A region may scroll if the keyboard can reach it. Text may end in an ellipsis if a `title`
    gives the whole of it.
    """
    problems = tab.evaluate(_FIND_MISFITS)
    assert problems == [], problems


def assert_accessible(tab):
    """Asserts that axe-core finds no serious or critical violation in the page as it is now."""
    from axe_playwright_python.base import AXE_SCRIPT

    if not tab.evaluate("'axe' in window"):
        tab.evaluate(AXE_SCRIPT)
    violations = tab.evaluate(
        """async () => {
          const options = {resultTypes: ["violations"], preload: false};
          return (await axe.run(options)).violations
            .filter((rule) => ["serious", "critical"].includes(rule.impact))
            .map((rule) => [rule.id, rule.nodes[0].html, rule.nodes[0].failureSummary]);
        }"""
    )
    assert violations == [], violations


def assert_usable(tab):
    """Asserts that the page fits and is accessible at each of `WIDTHS`, then restores its size."""
    size = tab.viewport_size
    for width in WIDTHS:
        tab.set_viewport_size({"width": width, "height": 800})
        # The page's resize handlers run before the second frame.
        tab.evaluate("new Promise(x => requestAnimationFrame(() => requestAnimationFrame(x)))")
        assert_fits(tab)
        assert_accessible(tab)
    tab.set_viewport_size(size)
