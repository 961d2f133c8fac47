"""The report's page in headless Chromium, by mouse and by keyboard, on a report that two xdist workers made."""

import itertools
import json
import random
import re
import shutil
from urllib.parse import urlencode

import commands
import pytest
from reviewed import FILES, HOSTILE

from dagtest.report import files, page, records
from dagtest.results import DagShape, TaskShape

pytestmark = pytest.mark.any_airflow

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
PATIENCE_MS = 60_000
ORDERS = {"test": "test_it.py::test_orders"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("reviewed")
    commands.write_files(root, FILES)
    _, output = commands.run(root, "pytest", "-q", "-n2", "--continue-on-collection-errors", "--dagtest-report=out")
    assert "2 failed, 2 passed, 1 error" in output, output
    return root / "out"


@pytest.fixture(scope="module")
def tab():
    program = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("Chromium is not installed")
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
        tab = driver.chromium.launch(executable_path=program, args=flags).new_page()
        tab.set_default_timeout(PATIENCE_MS)
        yield tab


class Reviewer:
    def __init__(self, tab, folder, by_keyboard):
        self.tab, self.folder, self.by_keyboard = tab, folder, by_keyboard
        self.find, self.panel = tab.locator, tab.locator("aside")

    def visit(self, address):
        self.tab.goto("about:blank")
        self.tab.goto(address)
        self.find("h1").wait_for()

    def open(self, **place):
        self.visit(f"{(self.folder / 'index.html').as_uri()}#{urlencode(place)}")

    def use(self, target):
        """Click it, or press Tab until it has the focus, and then Enter."""
        if not self.by_keyboard:
            return target.click()
        handle = target.element_handle()
        for _ in range(100):
            if (side := handle.evaluate("node => document.activeElement.compareDocumentPosition(node)")) == 0:
                return self.tab.keyboard.press("Enter")
            self.tab.keyboard.press("Tab" if side & 4 else "Shift+Tab")
        return pytest.fail(f"The Tab key does not reach {target}")

    def box(self, name):
        return self.find(f'svg [data-id="{name}"]')

    def open_task(self, name):
        self.use(self.box(name))
        expect(self.box(name)).to_have_class(re.compile("selected"))

    def lit(self):
        return self.find(".box:not(.dim)").evaluate_all("boxes => boxes.map(box => box.dataset.id)")


@pytest.fixture
def reader(tab, folder):
    """In every test, the page raises nothing, loads nothing, and makes no element of users' text."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error.stack),
        "console": lambda message: faults.append(message.text),
        "request": lambda request: faults.extend([request.url] * (not request.is_navigation_request())),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1400, "height": 900})
    yield Reviewer(tab, folder, by_keyboard=False)
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert (faults, tab.locator("img").count()) == ([], 0)
    assert not re.search(r"\0|undefined|\bnull\b|NaN|\[object|\b1 (DAG|run|task)s", tab.inner_text("body"))


@pytest.fixture(params=["mouse", "keyboard"])
def user(reader, request):
    reader.by_keyboard = request.param == "keyboard"
    return reader


def test_failures_are_listed_with_their_lines_and_import_errors(user):
    user.open()

    expect(user.find(".failure > code")).to_have_text([ORDERS["test"], "test_it.py::test_sum", "test_unreadable.py"])
    expect(user.find(".failure .source small")).to_have_text(["test_it.py:4", "test_it.py:7"])
    expect(user.find(".source code").first).to_have_text("""assert run["load"].state == "success", 'REDACTED'""")
    expect(user.find(".failure .gist").last).to_have_text("ModuleNotFoundError: No module named 'no_such_module'")
    broken = user.find("details", has_text="dags/broken.py")
    expect(broken.locator(".gist")).to_have_text(f"OSError: {HOSTILE} for REDACTED")
    user.use(broken.locator("summary"))
    expect(broken.locator("pre")).to_be_visible()
    user.use(user.find(".failure").nth(1))
    expect(user.find("details[open] pre")).to_contain_text([f"AssertionError: {HOSTILE}"])


def test_each_try_has_its_error_log_and_times_with_the_waits_between(user):
    user.open(**ORDERS)
    user.open_task("extract.fetch")

    expect(user.find(".try, .wait")).to_have_text(
        [
            re.compile(r"Try 1failed2025-01-01 00:00:00.*refusal 1 of REDACTED.*time 1\\x00", re.DOTALL),
            "Waited 5 min to retry",
            re.compile(r"Try 2failed2025-01-01 00:05:00.*refusal 2 of REDACTED.*time 2", re.DOTALL),
            "Waited 5 min to retry",
            re.compile(r"Try 3success2025-01-01 00:10:00[^E]*Logasking, time 3"),
        ]
    )
    bars = [bar.bounding_box() for bar in user.find(".lanes[aria-current] i:not(.idle)").all()]
    assert [left["x"] + left["width"] < right["x"] for left, right in itertools.pairwise(bars)] == [True, True]


def test_a_red_mapped_task_opens_on_the_instance_that_failed(user):
    user.open(**ORDERS, task="pick")
    user.open_task("load")

    expect(user.panel.locator("h2 code")).to_have_text("load[asia]")
    expect(user.panel).to_contain_text("ValueError: no warehouse in asia")
    expect(user.find(".instances a")).to_have_text(["europe", "asia", "REDACTED", HOSTILE])
    user.use(user.find(".instances a").first)
    expect(user.panel.locator("h2")).to_have_text("load[europe]success")


def test_triggered_runs_link_both_ways(user):
    user.open(test="test_it.py::test_chain")

    steps = [("Triggered", "second"), ("Triggered", "third"), ("Triggered by", "second"), ("Triggered by", "first")]
    for heading, dag_id in steps:
        link = user.find(f'.facts h4:text-is("{heading}") + a')
        expect(link).to_contain_text(dag_id)
        user.use(link)
        expect(user.find("h2 a")).to_have_text(dag_id)


def test_the_address_opens_on_the_same_task_and_back_works(user):
    user.open()
    user.use(user.find(".failure").first)
    user.open_task("pick")
    user.open_task("refunds")
    address = user.tab.url

    user.tab.go_back()
    expect(user.panel.locator("h2 code")).to_have_text("pick")
    user.tab.go_back()
    user.tab.go_back()
    expect(user.find(".failure")).to_have_count(3)
    user.visit(address)
    expect(user.panel.locator("h2 code")).to_have_text("refunds")
    expect(user.panel.locator("h2")).to_be_in_viewport()


def test_one_task_among_150_is_found_and_what_it_depends_on_is_lit(user):
    user.open(dag="wide")
    expect(user.box("check_47")).not_to_be_in_viewport()

    user.use(user.tab.get_by_label("Find a task"))
    user.tab.keyboard.type("CK_47")
    expect(user.tab.get_by_role("status")).to_have_text("1 of 150")
    expect(user.box("check_47")).to_be_in_viewport()
    assert user.lit() == ["check_47"]
    user.tab.keyboard.press("Enter") if user.by_keyboard else user.box("check_47").click()
    expect(user.panel.locator("h2 code")).to_have_text("check_47")
    assert (user.lit(), user.find("path.lit").count()) == (["read_47", "check_47", "write_47"], 2)
    user.tab.keyboard.press("Escape")
    expect(user.box("check_47")).to_be_focused()
    assert len(user.lit()) == 150


def test_the_graph_zooms(user):
    user.open(dag="wide")
    widths = []

    for name in "Zoom in", "Zoom out", "Fit the graph":
        user.use(user.tab.get_by_label(name))
        widths.append(user.box("read_0").bounding_box()["width"])

    assert widths[0] > widths[1] > widths[2]
    assert user.find(".canvas").evaluate("canvas => canvas.scrollHeight <= canvas.clientHeight")


def test_groups_are_drawn_and_fold(user):
    user.open(**ORDERS)
    expect(user.find(".group")).to_have_count(2)

    user.use(user.box("extract") if user.by_keyboard else user.box("extract").locator(".handle"))
    expect(user.box("extract")).to_contain_text("3 tasks")
    assert (user.box("extract.fetch").count(), user.find(".group").count()) == (0, 0)
    user.use(user.box("extract"))
    expect(user.box("extract.clean.dedupe")).to_be_visible()
    user.use(user.tab.get_by_label("Fold or unfold all groups"))
    expect(user.find(".group")).to_have_count(0)
    user.tab.get_by_label("Find a task").fill("dedupe")
    expect(user.box("extract.clean.dedupe")).to_be_visible()


def test_a_request_shows_its_reply(user):
    user.open(**ORDERS, task="extract.fetch")
    request = user.panel.locator("details", has_text="POST https://shop.example.com/orders")

    reply = {"orders": [7, 8], "access_token": "REDACTED", "echo": "REDACTED", "note": HOSTILE}
    expect(request.locator("pre")).to_have_text(['{"page": 1}', json.dumps(reply)])
    expect(request.locator("pre").last).to_be_visible()
    user.use(request.locator("summary"))
    expect(request.locator("pre").last).to_be_hidden()


def test_the_conf_an_empty_result_and_why_a_task_was_skipped_are_shown(user):
    user.open(**ORDERS)

    conf = {"day": "monday", "password": "REDACTED", "note": HOSTILE, "id": 9007199254740993}
    assert json.loads(user.find('h4:text-is("Conf") + pre').inner_text()) == conf
    user.open_task("refunds")
    expect(user.find('h4:text-is("Result") + pre')).to_have_text("[]")
    user.open_task("full")
    expect(user.find(".why")).to_have_text("The branch pick chose quick.")


def test_coverage_fits_a_phone(user):
    user.tab.set_viewport_size({"width": 360, "height": 740})
    user.open()
    overflow = "document.documentElement.scrollWidth - innerWidth"

    assert user.tab.evaluate(overflow) <= 0
    row = user.find(".cover", has_text="orders")
    expect(row).to_contain_text("tasks 9/12 · branches 1/271%Missing: publish, full, archive, pick -> full")
    user.use(row)
    user.open_task("full")
    expect(user.panel.locator("h2")).to_have_text("fullnever ran")
    expect(user.panel.locator("h2")).to_be_in_viewport()
    assert user.tab.evaluate(overflow) <= 0
    user.open(**ORDERS, task="load", instance=3)
    assert user.tab.evaluate(overflow) <= 0


def test_a_span_is_a_grid_of_runs_by_tasks(user):
    user.open(test="test_it.py::test_span")

    expect(user.find(".names code")).to_have_text(["wait", "count", "send"])
    expect(user.find(".column").nth(2).locator("a:not(.top)")).to_have_class(["success", "failed", "upstream_failed"])
    expect(user.panel).to_contain_text("AssertionError: a bad day")
    if user.by_keyboard:
        user.use(user.find(".columns"))
        user.tab.keyboard.press("ArrowRight")
    else:
        user.tab.get_by_title("count, 2025-01-04").click()
    expect(user.find(".facts")).to_contain_text("Logical date2025-01-04")
    expect(user.find(".column").nth(3)).to_have_attribute("aria-current", "true")


def test_effects_are_shown(reader):
    reader.open(**ORDERS, task="tell")

    expect(reader.panel.locator("summary")).to_have_text("email sendops@example.com")
    expect(reader.panel.locator("dd")).to_have_text(["Orders are in", HOSTILE])


def test_chaos_findings_and_surviving_mutants_are_listed_and_on_the_graph(user):
    user.open()

    expect(user.find("summary .chaos, summary .mutant")).to_have_text(
        ["not-idempotent", "mutant: retries", "mutant: downstream", "mutant: catchup"]
    )
    user.use(user.tab.get_by_role("link", name="orders: load"))
    expect(user.panel.locator("pre")).to_have_text([f"A second run doubles the rows.\n{HOSTILE}", "Delete them first."])
    marks = user.find(".mark").evaluate_all("marks => marks.map(m => [m.parentNode.dataset.id, m.classList[1]])")
    assert dict(marks) == {"extract.fetch": "mutant", "load": "chaos", "tell": "note"}
    assert (user.find("path.mutant").count(), user.find("path.missed").count()) == (1, 1)


def test_the_overview_is_filtered(reader):
    reader.open()

    reader.tab.get_by_label("Filter").fill("SPAN")

    expect(reader.find(".row:visible code, .item:visible")).to_have_text(["test_it.py::test_span"])


def test_no_file_holds_a_secret_or_a_nul(folder):
    for path in folder.iterdir():
        assert not re.search(r"Zq7|\0", path.read_text()), path


def random_shape(seed):
    """Groups may wait for each other, and ids may be names that JavaScript's objects have."""
    rng = random.Random(seed)
    names = ["constructor", "__proto__", "7", *(f"t{i}{'x' * rng.randrange(50)}" for i in range(rng.randrange(60)))]
    groups = [[], ["a"], ["b"], ["a", "a.c"], ["a", "a.c", "a.c.d"]] if seed % 2 else [[]]
    tasks = {}
    for at, name in enumerate(names):
        later = names[at + 1 :][: rng.choice([2, 60])]
        below = rng.sample(later, min(len(later), rng.randrange(3)))
        tasks[name] = TaskShape("Op", below, "all_success", False, [], rng.choice(groups))
    return DagShape(f"dag{seed}", "dags/many.py", "None", tasks)


def test_any_graph_is_drawn_in_its_frame_with_no_overlap_also_from_a_packed_page(reader, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "LONGEST_UNPACKED", 0)
    shapes = [*map(random_shape, range(16)), DagShape("empty", "dags/empty.py", "None", {})]
    files.write(tmp_path, records.document(shapes, []))
    assert "dags/many.py" not in (tmp_path / "index.html").read_text()
    reader.folder = tmp_path
    reader.open()
    measure = """nodes => nodes.map(node => {
      const {left, top, right, bottom} = (node.querySelector(":scope > rect") ?? node).getBoundingClientRect();
      return [node.dataset.id ?? "", {left, top, right, bottom}];
    })"""

    for shape in shapes:
        reader.tab.evaluate("id => { location.hash = `dag=${id}`; }", shape.dag_id)
        expect(reader.tab).to_have_title(f"{shape.dag_id} · dagtest")
        boxes = dict(reader.find("svg, svg [data-id]").evaluate_all(measure))
        holders = {"": set()} | {name: {"", *task.groups} for name, task in shape.tasks.items()}
        holders |= {g: {"", *t.groups[:at]} for t in shape.tasks.values() for at, g in enumerate(t.groups)}
        assert boxes.keys() == holders.keys()
        for (name, a), (other, b) in itertools.permutations(boxes.items(), 2):
            if other in holders[name]:
                assert b["left"] < a["left"] < a["right"] < b["right"], (shape.dag_id, name)
                assert b["top"] < a["top"] < a["bottom"] < b["bottom"], (shape.dag_id, name)
            elif name not in holders[other]:
                gaps = [b["left"] - a["right"], a["left"] - b["right"], b["top"] - a["bottom"], a["top"] - b["bottom"]]
                assert max(gaps) > 0, (shape.dag_id, name, other)
        edges = [(name, other) for name, task in shape.tasks.items() for other in task.downstream]
        assert reader.find("path").count() == len(edges)
        if "a" not in boxes and "b" not in boxes:
            assert all(boxes[name]["right"] < boxes[other]["left"] for name, other in edges)
        assert "None" not in reader.tab.inner_text("main")
