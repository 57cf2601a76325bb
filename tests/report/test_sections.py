"""The verdict and the sections claim nothing that a failed check or a test of too small a size rules out."""

import html
import re

import numpy as np
import pandas as pd
import pytest

import bidsmvpa
from bidsmvpa.analysis.verdict import format_fraction, format_terms
from bidsmvpa.cli.console import print_summary
from bidsmvpa.io.derivatives.output import Output
from bidsmvpa.report import page, selection
from bidsmvpa.report.sections import alternatives, evidence, maps
from bidsmvpa.report.text.methods import PaperText, merge_methods
from bidsmvpa.report.text.rendering import ENVIRONMENT
from bidsmvpa.workflows.job import Summary
from tests.helpers import find_mask, save_image, write_tsv

LABELS = [f"{number:02}" for number in range(1, 11)]
SHAPE = (3, 3, 3)


@pytest.fixture(scope="module")
def run_level(tmp_path_factory):
    """Return a function that analyses ten subjects. Patients decode better in the regions a and c, and b is noise."""
    root, rng, tables = tmp_path_factory.mktemp("sections"), np.random.default_rng(0), []
    patterns, slices = rng.choice([-1, 1], (3, *SHAPE)), np.indices(SHAPE)[0]
    for index, label in enumerate(LABELS):
        codes = np.concatenate([rng.permutation(6) % 3 for _ in range(8)])
        contexts = np.tile(np.repeat(["old", "new"], 6), 4)
        amplitudes = np.array([0.4 + 1.2 * (index % 2), 0, 1.2 * (index % 2)])[slices]
        signals = patterns[codes] * amplitudes * np.where(contexts == "old", 1, 0.3)[:, None, None, None]
        save_image(root / f"{label}.nii", np.moveaxis(signals + rng.normal(size=signals.shape), 0, -1), np.eye(4))
        columns = {"run": np.repeat([1, 2, 3, 4], 12), "trial_type": np.take(list("xyz"), codes), "context": contexts}
        tables.append(pd.DataFrame({"path": f"{label}.nii", "subject": label, **columns}))
    write_tsv(root / "betas.tsv", pd.concat(tables))
    write_tsv(root / "participants.tsv", pd.DataFrame({"participant_id": LABELS, "group": ["control", "patient"] * 5}))
    masks = {name: save_image(root / f"{name}.nii", 1.0 * (slices == n), np.eye(4)) for n, name in enumerate("abc")}

    def run_level(name, count, group_options=None, has_control=False, **options):
        """Return the results of ``count`` subjects, and then their group's if there are ``group_options``."""
        options = {"permutations": 59, "random_runs": 0, "roi": {"a": masks["a"], "b": masks["b"]}} | options
        options |= {"control_roi": {"c": masks["c"]}} if has_control else {}
        shared = {"name": name, "participant_label": LABELS[:count], "nprocs": 1, "no_report": True}
        bidsmvpa.run(root, root / "out", "participant", betas=root / "betas.tsv", **shared, **options)
        if group_options is not None:
            bidsmvpa.run(root, root / "out", "group", permutations=199, **shared, **group_options)
        labels = LABELS[:count] + [None] * (group_options is not None)
        return [bidsmvpa.load(root / "out", name, label) for label in labels]

    return run_level


@pytest.fixture(scope="module")
def failed_group(run_level):
    return run_level("failed", 10, {"covariate": ["group"], "power": True}, has_control=True)


@pytest.fixture(scope="module")
def small_group(run_level):
    return run_level("small", 4, {"covariate": ["group"], "power": True}, by="context")


@pytest.fixture
def read_sections(monkeypatch):
    """Return a function that gives the text of each section of a report by its key, and draws no figure."""
    monkeypatch.setattr(page, "list_figures", lambda results: {})
    monkeypatch.setattr(maps, "render_viewer", lambda *arguments: "")

    def read_sections(results):
        markup = page.render_report(Output(results.report.parent, results.name, results.subject), results)[0]
        sections = re.findall(r'(?s)<section id="([\w-]+)">\s*<h2>.*?</h2>(.*?)</section>', markup)
        return {key: " ".join(html.unescape(re.sub("<[^>]*>", " ", text)).split()) for key, text in sections}

    return read_sections


def test_a_failed_group_claims_no_prevalence_and_no_absence_of_explanations(failed_group, read_sections):
    sections = read_sections(failed_group[-1])
    assert "detectable in at least" not in sections["verdict"]
    assert sections["prevalence"].startswith("Not known in a: ")
    assert sections["alternatives"].startswith("Possibly in a: no recorded variable was found to explain it, but")
    assert "A check failed in a, b, so no comparison or covariate is planned there." in sections["power"]


def test_a_control_is_not_said_to_carry_half_of_an_absent_effect(failed_group):
    messages = failed_group[-1].checks.query("check == 'control_roi'").set_index("region")["message"]
    assert "carries half of the effect" in messages["a"]
    assert "although this region does not" in messages["b"]


def test_the_effect_in_a_control_is_told_with_its_numbers(failed_group, read_sections):
    row = failed_group[-1].tables["covariates"].set_index("region").loc["c"]
    sections = read_sections(failed_group[-1])
    assert sections["verdict"].startswith("Does the balanced accuracy depend on group (patient minus control)?")
    assert f"c (control): {row.estimate:.3f} (95% interval {row.ci_low:.3f} to {row.ci_high:.3f}" in sections["verdict"]
    assert f"was significant, at {row.estimate:.2f} (95% interval {row.ci_low:.2f} to" in sections["methods"]


def test_no_sentence_has_a_stored_term_or_a_doubled_difference(small_group, read_sections):
    sections = read_sections(small_group[-1])
    text = " ".join(sections[key] for key in ("verdict", "power", "checks", "methods"))
    assert "For the test of the effect of group (patient minus control) in a" in text
    assert re.findall(r"group\[|difference in difference|the first new", text) == []


@pytest.mark.parametrize(
    ("key", "expected"),
    [("covariates", "Unknown: no term can be tested."), ("levelcontrasts", "is too small to be significant: p is")],
)
def test_a_test_that_is_too_small_is_not_told_as_a_null_result(small_group, read_sections, key, expected):
    assert expected in read_sections(small_group[-1])[key]


def test_the_verdict_names_four_small_tests_and_the_results_text_all(small_group, read_sections, monkeypatch):
    monkeypatch.setattr(small_group[-1].metadata, "min_p", {f"statistic {index}": 0.25 for index in range(7)})
    sections = read_sections(small_group[-1])
    assert "statistic 3 (p at least 0.250), or of 3 more that the results text lists." in sections["verdict"]
    assert "statistic 6 (p at least 0.250)." in sections["methods"]


def test_the_terminal_prints_no_p_without_permutations(run_level, capsys):
    print_summary(Summary({"sub-01": run_level("untested", 1, permutations=0, by="context")[0]}))
    output = capsys.readouterr().out
    assert "That cannot be tested. There were no permutations." in output
    assert "corrected p" not in output


def test_the_verdict_leads_with_the_difference_between_levels(small_group, read_sections):
    row = small_group[1].tables["levelcontrasts"].set_index("region").loc["a"]
    verdict = read_sections(small_group[1])["verdict"]
    assert verdict.startswith("Does the balanced accuracy of the level new differ from that of old?")
    assert f"a: {row.difference:.3f} (95% interval {row.ci_low:.3f} to {row.ci_high:.3f}" in verdict
    assert "that of old? ✓ checks: pass That cannot be tested." in read_sections(small_group[-1])["verdict"]


def test_a_searchlight_with_too_few_permutations_counts_no_spheres(run_level, read_sections):
    sections = read_sections(*run_level("few", 1, permutations=9, searchlight=1))
    assert "spheres and" not in sections["verdict"]
    assert "Its test is too small for any p to reach 0.05" in sections["map-score"]
    assert "The searchlight could not be tested." in sections["methods"]


def test_tied_variants_are_listed_by_score_and_the_median_has_one_p(run_level):
    results = run_level("variants", 2, robustness=["model=ridge,gnb,correlation"])[1]
    results.tables["robustness"]["p"] = 0.02
    section = next(section for section in evidence.build_sections(results) if section.key == "robustness")
    assert list(section.tables[0].rows["score"][:5]) == sorted(results.tables["robustness"]["score"])[::-1][:5]
    for row in results.tables["robustnessmedian"].itertuples():
        for text in (section.sentences[0], " ".join(PaperText([results], "md").results)):
            assert f"{row.score:.2f} (corrected p = {row.p_fwe:.3f})" in text


def test_the_table_and_the_text_quote_the_same_form_of_an_alternative(failed_group):
    results = bidsmvpa.load(failed_group[0].report.parent, "failed", "02")
    forms = {"retained": [0.4, 0.1], "retained_low": [-2, -1], "retained_high": 2.0, "score": 0.9, "status": "warn"}
    results.tables["nuisance"] = pd.DataFrame({"region": "a", "nuisance": "rating", "role": "recorded", **forms})
    assert list(next(alternatives.build_sections(results)).tables[0].rows["retained"]) == [0.1]
    assert list(selection.select_raised_alternatives(results)["retained"]) == [0.1]
    assert "the effect could not be told from that of rating" in " ".join(PaperText([results], "md").results)


def test_each_kind_of_analysis_in_a_study_opens_separate_methods(run_level, failed_group):
    analyses = [failed_group[0], *run_level("distances", 1, no_decoding=True, rsa=[])]
    openings = [" ".join(paragraph.split()[:6]) for paragraph in merge_methods(analyses, analyses)]
    assert openings == [
        f"For the analysis {end}" for end in ("failed: Multivariate decoding", "distances: Multivariate pattern")
    ]


@pytest.mark.parametrize(("count", "total", "expected"), [(1, 3, "runs is"), (2, 3, "runs are"), (0, 1, "run is")])
def test_a_verb_agrees_with_its_fraction(count, total, expected):
    assert format_fraction(count, total, "run") == f"{count} of {total} {expected}"


def test_an_interaction_is_spelled_out():
    assert format_terms("effect of group[b - a]:age") == "effect of group (b minus a) by age"


@pytest.mark.parametrize("path", ["bids:raw:atlas.nii.gz", "bids:raw:masks/atlas.nii.gz", "/data/atlas.nii.gz"])
def test_the_text_names_a_file_without_its_location(path):
    assert ENVIRONMENT.from_string("{{ path | filename }}").render(path=path).strip() == "atlas.nii.gz"


def test_the_regions_figure_is_reused_only_for_the_same_regions(strong_study, command, tmp_path):
    for name, mask in (("first", "signal"), ("second", "signal"), ("third", "control")):
        command(strong_study, "--roi", f"a={find_mask(strong_study, mask)}", "--name", name, report=True)
    first, second, third = (path.read_text() for path in sorted(tmp_path.rglob("*_regions.svg")))
    assert first == second
    assert first != third


@pytest.mark.parametrize(("count", "expected"), [(1, "1 sphere that is"), (2, "2 spheres that are")])
def test_the_title_of_a_map_agrees_with_its_count(count, expected):
    assert maps._format_title("spheres that are significant", np.ones(count)) == f"{expected} significant"
