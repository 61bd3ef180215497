"""The code in the manual and the examples runs as written."""

import re
import runpy
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

import laplacebnn as lb

ROOT = Path(__file__).parent.parent
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(code_blocks(page)), {"__name__": "__main__"})
    assert not re.search(r"\bnan\b", capsys.readouterr().out)


@pytest.mark.filterwarnings("error")
def test_the_readme_has_one_example_that_needs_no_extra_and_repeats(capsys):
    [example] = code_blocks(ROOT / "README.md")
    assert set(re.findall(r"(?m)^(?:import|from) (\w+)", example)) == {"torch", "laplacebnn"}
    printed = []
    for _ in range(2):
        exec(example, {})
        printed.append(capsys.readouterr().out)
    assert "log evidence" in printed[0]
    assert printed[0] == printed[1]


def test_the_demo_reports_and_draws(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    assert re.search(r"alpha.*beta.*gamma.*log evidence.*coverage.*ridge", capsys.readouterr().out, re.DOTALL)
    assert (tmp_path / "demo.png").stat().st_size > 0


#: By example, what it sets out to show.
SHOWN = {
    "raw_table": lambda run: 0.88 < ((run.lower < run.y_test) & (run.y_test < run.upper)).mean() < 0.99,
    "wrong_labels": lambda run: run.found > 0.9,
    "model_choice": lambda run: run.ranking.best in ("4 hidden", "16 hidden") and run.ranking["linear"]["behind"] > 50,
    "image_classifier": lambda run: run.doubt[len(run.x_test) :].mean() > 2 * run.doubt[: len(run.x_test)].mean(),
    "bayesian_optimisation": lambda run: run.y.max() > -0.42,
    "active_learning": lambda run: run.errors["chosen"] < 0.8 * run.errors["random"],
    "experiment_design": lambda run: run.planned_std < 0.8 * run.even_std,
    "side_by_side": lambda run: all(row["distance"] < 0.02 for row in run.scores.values()),
    "decay_map": lambda run: 0.94 < run.coverage < 0.96 and (~run.is_fitted).sum() == 9,
    "peaks": lambda run: run.ranking.best == "2 peaks" and run.probabilities["2 peaks"] > 0.8,
    "pharmacokinetics": lambda run: (
        run.clearance["lower"] < run.CLEARANCE < run.clearance["upper"]
        and run.known[1] - run.known[0] < (run.new[1] - run.new[0]) / 2
    ),
    "forecast": lambda run: (
        run.scores["AR(1)"]["log_likelihood"] > run.scores["AR(0)"]["log_likelihood"] + 0.2
        and run.scores["AR(1)"]["coverage"] > 0.88
    ),
    "physics_informed": lambda run: run.damping["lower"] < run.DAMPING < run.damping["upper"] < 1.3 * run.DAMPING,
    "graph_network": lambda run: run.accuracy > 0.7 and run.scores["whole graphs"]["coverage"] > 0.88,
    "unet": lambda run: 0.92 < run.coverage < 0.98,
    "lora_classifier": lambda run: run.scores["laplace"]["log_likelihood"] > -0.5,
    "lora_next_token": lambda run: run.tokenizer.decode(run.likeliest.indices[0]) in (" running", " shut"),
    "timm_resnet": lambda run: run.accuracy > 0.7 and run.unknown.entropy().mean() > 1.5 * run.known.entropy().mean(),
    "topics": lambda run: any("exception" in topic for topic in run.words),
}


@pytest.mark.parametrize("name", SHOWN)
@pytest.mark.slow
def test_an_example_shows_what_it_says(name, tmp_path, monkeypatch):
    if name == "timm_resnet":  # it needs a torchvision that was built for the installed torch
        pytest.importorskip("timm", exc_type=ImportError)
    monkeypatch.chdir(tmp_path)
    expected = {"peaks": "far from Gaussian.*3 peaks", "decay_map": "Of 4,096 curves"}
    with pytest.warns(lb.FitWarning, match=expected[name]) if name in expected else nullcontext():
        variables = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert SHOWN[name](SimpleNamespace(**variables))


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        target = page.parent / name if name else page
        assert target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_gallery_shows_every_figure():
    scripts = {path.stem for path in ROOT.glob("paper_figures/[a-z]*.py")} - {"style"}
    assert set(re.findall(r"figures/(\w+)\.png", (ROOT / "docs" / "gallery.md").read_text())) == scripts
