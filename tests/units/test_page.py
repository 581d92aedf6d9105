"""`report.html` in a real browser, and the report as Markdown."""

import re

import pytest
from msgspec.structs import replace

from tests.snapshots.test_nodes import PARTING, merged
from tests.snapshots.test_partings import CASES
from tests.support import browser
from tests.support.nodes import widened
from tests.support.snapshots import changed, findings, stalled, with_last_event, with_process
from whyhang.model.finding import Outcome, Report
from whyhang.report import html, markdown

HOSTILE = "</code><script>document.title = 1</script><img src=//nowhere.invalid/x>````"
PHONE, DESK = {"width": 360, "height": 740}, {"width": 1200, "height": 800}


def report(snapshot):
    return Report(ranks=3, outcome=Outcome.ENDED, findings=tuple(findings(snapshot)))


@pytest.fixture(scope="module")
def chromium():
    if browser.program() is None:
        pytest.skip("needs Chromium")
    with browser.chromium() as started:
        yield started


@pytest.fixture
def opened(chromium, tmp_path):
    def open_page(snapshot, viewport=DESK, **options):
        (file := tmp_path / "report.html").write_bytes(html.render(report(snapshot)))
        page = chromium.new_page(viewport=viewport, **options)
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(file.as_uri())
        return page

    fetched = []
    yield open_page
    assert all(url.startswith("file:") for url in fetched)
    for context in chromium.contexts:
        context.close()


def test_the_first_screen_has_the_verdict_the_line_the_values_and_the_fix(opened):
    page = opened(stalled(PARTING))
    assert page.locator("h1").inner_text().startswith("rank 2 left the step loop")
    assert page.locator("mark").inner_text() == "step * rank == 2 * 2"
    assert page.locator(".sides th[scope=col]").all_inner_texts() == ["rank 2", "ranks 0, 1"]
    assert page.locator(".fix p").first.bounding_box()["y"] < DESK["height"]


def test_the_parting_shows_without_colour_and_a_call_opens_by_keyboard(opened):
    page = opened(stalled(PARTING), forced_colors="active")
    assert page.locator("td.parting").all_inner_texts() == ["B", "A"]
    assert page.locator(".call:visible").count() == 0
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.matches('td.parting a')"):
            break
    page.keyboard.press("Enter")
    assert re.search(r"barrier.*train.py:12", page.locator(".call:visible").inner_text(), re.DOTALL)


def test_a_ring_of_waits_is_drawn_as_a_ring(opened):
    said = opened(stalled(CASES["a ring of sends"][-1])).locator("svg").get_attribute("aria-label")
    assert sorted(re.findall(r"from rank (\d) to rank (\d)", said)) == [
        ("0", "1"),
        ("1", "2"),
        ("2", "0"),
    ]


def test_a_setting_that_differs_is_marked_in_words(opened):
    snapshot = stalled(PARTING)
    for number in range(3):
        snapshot = changed(
            snapshot, number, lambda r: with_process(r, torch=f"2.{r.number // 2}", python="3.12")
        )
    assert opened(snapshot).locator(".facts th").all_inner_texts() == ["torch differs", "Python"]


@pytest.mark.parametrize(
    "name", ["a flag that a returned method set", "a shorter loader", "a ring of sends"]
)
def test_nothing_is_wider_than_a_phone(opened, name):
    page = opened(stalled(CASES[name][-1]), PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


WORST_CONTRAST = """() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(v => v / 255)
    .map(v => v <= .04045 ? v / 12.92 : ((v + .055) / 1.055) ** 2.4)
    .reduce((sum, v, at) => sum + v * [.2126, .7152, .0722][at], .05);
  const behind = node => {
    const own = getComputedStyle(node).backgroundColor;
    return own == "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : own;
  };
  return Math.min(...[...document.querySelectorAll("main *")].filter(node => node.innerText).map(node => {
    const ratio = light(getComputedStyle(node).color) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(opened, scheme):
    assert opened(stalled(PARTING), color_scheme=scheme).evaluate(WORST_CONTRAST) >= 4.5


def hostile():
    snapshot = stalled(
        f"dist.barrier()\nif {HOSTILE!r} and rank == 0: dist.barrier()\ndist.all_reduce()"
    )
    return changed(snapshot, 0, lambda rank: with_process(rank, host=HOSTILE, torch=HOSTILE))


def test_source_code_and_names_stay_text(opened):
    page = opened(hostile())
    assert page.locator("script, img").count() == 0
    assert HOSTILE in page.locator("mark").inner_text()
    assert HOSTILE in page.locator(".facts").inner_text()


def test_markdown_keeps_the_users_text_inside_its_fence():
    before, inside, after = markdown.render(report(hostile()), "").split("`````")
    assert before.startswith("**error\\[divergent-branch\\]")
    assert HOSTILE in inside
    assert not re.search(r"(?<!\\)<", after)


def test_the_page_does_not_grow_with_the_ranks_even_if_each_behaves_in_its_own_way():
    def size(ranks):
        snapshot = merged(list(widened(stalled(PARTING, 4), ranks, 8)))
        (world,) = snapshot.worlds
        each = (
            with_last_event(r, call=replace(r.events[-1].call, elements=r.number))
            for r in world.ranks
        )
        return len(
            html.render(report(replace(snapshot, worlds=(replace(world, ranks=tuple(each)),))))
        )

    assert size(1024) < 1.1 * size(256) < 200_000
