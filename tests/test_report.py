"""The report, made from real runs and used in headless Chromium."""

import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

from foldwise.workflow.report import Report, report
from foldwise.workflow.report.sweeps import importance
from harness import Project, wait_until
from staged import folder as folder
from test_array_commands import MARKUP as MARKUP_AS_A_WORD, stage_documents, stage_masks
from windows_tables import as_if_read_by_the_release, write_windows_tables

MARKUP = """</script><img src=x onerror="console.error(1)"><b>bold</b> & {{plotly}} %{y}"""
NAME = "<b>fast & <a href='x'>loose"
SECRET = "hunter2-very-secret"


def content_of(page):
    return json.loads(re.search(r'id="content">(.*?)</script>', page.read_text(encoding="utf-8"))[1])


@pytest.fixture(scope="module")
def competition(tmp_path_factory, warm_python):
    """Two experiments of two folds, a sweep, a run that crashed and one that is going; and their report."""
    project = Project(tmp_path_factory.mktemp("report") / "competition", warm_python)
    settings = {"remark": "plain", "hf_token": SECRET, "search_space": {"lr": (0.001, 0.1)}, "train_df": "train.csv"}
    project.append("configs/cfg_toy.py", f"vars(cfg).update({settings!r})")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=list("abc"))
    table = table.assign(id=["007", MARKUP, *map(str, range(100, 138))], y=table.a - table.b, w=1, fold=[0, 1] * 20)
    table.loc[1, "y"] = 7
    table.to_csv(project / "train.csv", index=False)

    for fold in (0, 1):
        project.train("-C", "cfg_toy", "--fold", fold, "--name", "slow", "--lr", 0.001)
        project.train("-C", "cfg_toy", "--fold", fold, "--name", NAME, "--remark", MARKUP)
    project.train("-C", "cfg_toy", "--name", "crashed", env={"TOY_AT": "forward:28:raise"}, status=1)
    with project.run("crashed").file("log", ".jsonl").open("a") as log:
        log.write('{"step": 8, "loss": 0.')
    project.foldwise("sweep", "-C", "cfg_toy", "--trials", 5, "--epochs", 1, "--name", "searched")
    project.start("-C", "cfg_toy", "--name", "going", "--epochs", 3, env={"TOY_AT": "forward:24:wait"})
    wait_until((project / "waiting0").exists)
    project.foldwise("report", "-o", "report.html")
    yield project
    project.close()


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on the PATH (Debian: chromium, chromium-driver)")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync disable-dev-shm-usage window-size=1300,900" + " no-sandbox" * (os.geteuid() == 0)
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def column(browser, section, title):
    return browser.execute_script(
        """const table = document.querySelector(`#${arguments[0]} table`);
        const place = [...table.rows[0].cells].findIndex((cell) => cell.textContent === arguments[1]);
        return [...table.tBodies[0].rows].map((row) => row.cells[place].textContent);""",
        section,
        title,
    )


def click(browser, selector, text):
    (element,) = [found for found in find(browser, selector) if found.get_property("textContent") == text]
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
    element.click()


def assert_quiet(browser, page):
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url for url in urls if not url.startswith(("data:", "blob:"))} == {page.as_uri()}


@pytest.mark.slow
def test_the_page_works_offline(competition, browser):
    from selenium.webdriver import ActionChains

    page = competition / "report.html"
    browser.get(page.as_uri())
    sections = ["Leaderboard", "Curves", "Folds", "Errors", "Sweeps", "Time", "Runs"]
    assert [title.text for title in find(browser, "h2")][:7] == sections
    assert len(find(browser, ".chart .cartesianlayer")) == len(find(browser, ".chart")) == 11

    # Users' text is text, in tables and in charts.
    assert MARKUP in column(browser, "leaderboard", "remark")
    assert column(browser, "errors", "id")[0] == MARKUP
    assert NAME[:20] in "".join(text.get_property("textContent") for text in find(browser, "#folds .legendtext"))
    assert not find(browser, "main img, main b, main svg a")

    ranked = column(browser, "leaderboard", "experiment")
    assert ranked[:2] == [NAME, "slow"]
    click(browser, "#leaderboard th", "score")
    rising = column(browser, "leaderboard", "score")
    click(browser, "#leaderboard th", "score")
    assert rising == [*sorted(rising[:3], key=float), "", ""]
    assert column(browser, "leaderboard", "score") == [*rising[2::-1], "", ""]
    assert column(browser, "leaderboard", "experiment") != ranked

    first, second = find(browser, "#curves .chart")[:2]
    assert len(find(first, ".scatterlayer .trace")) == 7
    click(browser, ".chip", "slow")
    assert len(find(first, ".scatterlayer .trace")) == 5
    click(browser, ".chip", "fold0")
    assert len(find(first, ".scatterlayer .trace")) == 1

    ActionChains(browser).move_to_element(find(first, ".point")[-1]).perform()
    hover = wait_until(lambda: find(first, ".hovertext"))[0].get_property("textContent")
    assert f"{competition.run(NAME, 'fold1').result['score']:.5g} at step 10" in hover and NAME in hover
    area = find(first, ".nsewdrag")[0]
    ActionChains(browser).move_to_element(area).click_and_hold().move_by_offset(90, 0).release().perform()
    ranges = "return [...arguments].map((chart) => chart.layout.xaxis.range)"
    wait_until(lambda: browser.execute_script(ranges, second)[0][0] > 7)
    assert len({tuple(ends) for ends in browser.execute_script(ranges, first, second)}) == 1
    assert_quiet(browser, page)


def test_the_page_works_in_a_narrow_notebook_cell(competition, browser):
    cell = Report(competition / "report.html", [])._repr_html_()
    page = competition.write("notebook.html", f'<meta charset="utf-8"><div style="width: 390px">{cell}</div>')
    browser.get("about:blank")
    browser.get_log("performance")
    browser.get(page.as_uri())
    browser.switch_to.frame(0)
    wait_until(lambda: len(find(browser, ".chart .cartesianlayer")) == 11)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
    assert_quiet(browser, page)


def test_the_numbers_are_those_of_the_runs(competition):
    page = competition / "report.html"
    assert SECRET not in page.read_text(encoding="utf-8")
    content, truth = content_of(page), pd.read_csv(competition / "train.csv", dtype={"id": str}).set_index("id").y
    (ranking,) = content["rankings"]
    rows, errors = {row["name"]: row for row in ranking["rows"]}, {}
    for name in (NAME, "slow"):
        folds = [competition.run(name, fold) for fold in ("fold0", "fold1")]
        errors[name] = pd.concat(run.table("predictions_val") for run in folds).set_index("id").y - truth
        assert rows[name]["score"] == pytest.approx(np.sqrt((errors[name] ** 2).mean()), rel=1e-5)
        assert dict(rows[name]["by_fold"]) == pytest.approx(dict(enumerate(r.result["score"] for r in folds)), rel=1e-5)
    assert ranking["correlation"]["values"][0][1] == pytest.approx(errors[NAME].corr(errors["slow"]), abs=1e-4)
    worst = errors[NAME].abs().nlargest(25).index
    assert [row[0] for row in ranking["errors"][0]["worst"]] == worst.tolist()
    assert "007" in ranking["errors"][0]["ids"]
    assert sorted(ranking["options"]) == ["epochs", "lr", "remark"]

    runs = {run["experiment"]: run for run in content["runs"] if run["fold"] == "fold0"}
    states = {name: (runs[name]["state"], runs[name]["step"]) for name in ("slow", "crashed", "going")}
    assert states == {"slow": ("finished", 10), "crashed": ("stopped", 7), "going": ("running", 6)}
    (loss,) = [curve for curve in runs["crashed"]["curves"] if curve["key"] == "loss"]
    assert loss["x"] == list(range(1, 8))
    slow = competition.run("slow")
    (loss,) = [curve for curve in runs["slow"]["curves"] if curve["key"] == "loss"]
    assert loss["y"] == pytest.approx(slow.logged("loss"), rel=1e-4)
    assert runs["slow"]["epoch_ends"] == [[5, 1], [10, 2]]
    assert runs["slow"]["time"]["forward"] == pytest.approx(sum(slow.logged("time/forward")))

    trials = json.loads((competition / "output/searched/sweep/sweep.json").read_text())["trials"]
    (sweep,) = content["sweeps"]
    assert sweep["parameters"][0]["values"] == pytest.approx([trial["params"]["lr"] for trial in trials], rel=1e-5)
    assert len([name for name in content["experiments"] if name.startswith("trial_")]) == 1  # the best


def test_a_report_on_an_unfinished_run_alone(competition):
    competition.foldwise("report", "output/going", "-o", "going.html")
    (run,) = content_of(competition / "going.html")["runs"]
    assert run["score"] == pytest.approx(competition.run("going").logged("val_score")[-1], rel=1e-5)


def test_classes_get_a_confusion_matrix_and_damage_gets_a_note(project):
    project.train(
        "-C", "cfg_digits", "--fold", 0, "--max_steps", 10, "--channels", 4, "--warmup", 0, "--trackers", "None"
    )
    project.write("output/broken/fold0/run_seed1.json", "{")
    assert "broken is left out" in project.foldwise("report").stderr
    (view,) = content_of(project / "output/report.html")["rankings"][0]["errors"]
    run = project.run("cfg_digits")
    options = json.loads(run.file("config", ".json").read_text())
    predictions = pd.read_csv(run.file("predictions_val", ".csv"), index_col=options["id_col"])
    truth = pd.read_csv(project / options["train_df"], index_col=options["id_col"]).label[predictions.index]
    found = np.zeros((10, 10), int)
    for true, predicted, rows in view["cells"]:
        found[true, predicted] = rows
    assert view["classes"] == list("0123456789")
    assert found.tolist() == confusion_matrix(truth, predictions.to_numpy().argmax(axis=1)).tolist()
    assert view["worst"][0][4] == pytest.approx(1 - predictions.to_numpy()[range(len(truth)), truth].min(), rel=1e-3)


def test_tables_in_another_encoding_are_read_once_it_is_named(project):
    flags = write_windows_tables(project)
    with as_if_read_by_the_release(project):
        for fold in (0, 1):
            project.train("-C", "cfg_toy", "--fold", fold, *flags)
    assert "table_encoding" in project.foldwise("report").stderr
    assert project.foldwise("report", "--table_encoding", "cp1252").stderr == ""

    (ranking,) = content_of(project / "output/report.html")["rankings"]
    truth = pd.read_csv(project / "train_df.csv", encoding="cp1252", index_col="id").y
    oof = pd.concat(project.run(fold=f"fold{fold}").table("predictions_val") for fold in (0, 1)).set_index("id").y
    assert ranking["rows"][0]["score"] == pytest.approx(np.sqrt(((oof - truth) ** 2).mean()), rel=1e-5)
    assert ranking["errors"][0]["ids"] == truth.index.tolist()


def test_a_damaged_sweep_gets_a_note(competition, tmp_path):
    sweep = json.loads((competition / "output/searched/sweep/sweep.json").read_text())
    del sweep["trials"][2]["state"]
    (tmp_path / "sweep.json").write_text(json.dumps(sweep))
    outcome = competition.foldwise("report", tmp_path, "output/going", "-o", tmp_path / "report.html")
    assert "sweep.json is damaged: it lacks state" in outcome.stderr
    assert content_of(tmp_path / "report.html")["experiments"] == ["going"]


def test_the_parameter_that_decides_matters_most():
    random = np.random.default_rng(0)
    settings = {"noise": random.random(60).tolist(), "lr": (10 ** random.uniform(-5, -1, 60)).tolist()}
    settings |= {"pool": random.choice(["max", "mean", "gem"], 60).tolist(), "mix": random.random((60, 2)).tolist()}
    by_lr = [abs(np.log10(lr) + 3) for lr in settings["lr"]]
    assert importance(settings, [*by_lr[:-3], None, None, None])[1] > 0.8
    assert importance(settings, [(pool == "gem") + random.normal(0, 0.01) for pool in settings["pool"]])[2] > 0.6
    assert importance(settings, [1.0] * 60) is None


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["output/slwo"], "Did you mean output/slow?"),
        (["output/slow/fold0"], "Name the experiment"),
        (["-o", "train.csv"], ".html"),
        (["--table_encoding", "cp9999"], "no text encoding"),
        (["output/going", "-o", "train.csv/report.html"], "Cannot write"),
    ],
)
def test_mistakes_are_told(competition, argv, words):
    assert words in competition.foldwise("report", *argv, status=2).stderr


def test_masks_and_documents_are_shown_also_on_a_phone(folder, browser):
    stage_masks()
    stage_documents()
    page = report().path.absolute()
    browser.get_log("performance")
    browser.get(page.as_uri())
    pictures = find(browser, ".examples img")
    assert len(pictures) == 7 + 3 and all(picture.get_property("naturalWidth") == 9 for picture in pictures)

    find(browser, "#errors option")[1].click()
    assert [mark.text for mark in find(browser, "mark.spurious bdi")] == ["New", MARKUP_AS_A_WORD]
    assert not find(browser, "main img")
    browser.set_window_size(390, 800)
    try:
        for option in find(browser, "#errors option"):
            option.click()
            wait_until(lambda: browser.execute_script("return document.body.scrollWidth <= innerWidth"), 20)
    finally:
        browser.set_window_size(1300, 900)
    assert_quiet(browser, page)
