"""Every number and every named check in the paper's text agrees with the tables, in each kind of analysis."""

import itertools
import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import bidsmvpa
from benchmarks.golden import inputs as golden_inputs
from bidsmvpa.checks import CHECKS
from bidsmvpa.errors import format_count
from bidsmvpa.report.text.methods import PaperText, render_citation_files
from bidsmvpa.report.text.rendering import BOILERPLATE, merge_paragraphs
from tests.helpers import edit_tables, read_tsv
from tests.report.claims import NUMBER, Tables, join_words, split_sentences

SEED = 34
ROI, TWO_ROIS = {"roi": ["strong={}/strong.nii.gz"]}, {"roi": ["strong={}/strong.nii.gz", "weak={}/weak.nii.gz"]}
CONTROL, ATLAS = {"control_roi": ["control={}/control.nii.gz"]}, {"atlas": "{}/atlas_dseg.nii.gz"}
SIDES = {"train": ["context=old"], "test": ["context=new"]}
MEASURES = {"pairwise": True, "learning_curve": True, "robustness": ["model=ridge,gnb"], "relate": ["rating"]}
# The number of participants, their options, the group's options, and phrases that the group's results must have.
KINDS = {
    "regions": (2, TWO_ROIS | CONTROL | MEASURES | {"random_runs": 3}, {},
                ["pairs of classes", "when trained on", "the variants scored", "trials' evidence", "control region"]),
    "atlas": (2, ATLAS | {"times": "-6:6:6"}, {}, ["of 21 time points (3 in each of 7", "s from the onset (95%"]),
    "time": (2, ROI | {"times": "2:8:2", "generalize": True}, {}, ["significant from", "generalisation between"]),
    "searchlight": (2, {"searchlight": 5, "rsa": ["{}/model.tsv"]} | ROI, {}, ["A cluster of", "model named model"]),
    "rsa": (3, ROI | {"rsa": ["{}/model.tsv", "{}/animacy.tsv"], "no_decoding": True}, {},
            ["distances between classes", "partial Spearman", "noise ceiling", "minus that for"]),
    "forward": (2, ROI | {"encode": ["trial_type"], "lags": "0:10"}, {}, ["held-out r"]),
    "cross": (2, ROI | SIDES | {"metric": "distinctness", "times": "0:8:4", "train_times": "3:8"}, {},
              ["distinctness", "over time"]),
    "reinstatement": (2, ROI | {"reinstatement": "item", "train": ["run<3"], "test": ["run>2"], "no_decoding": True},
                      {}, ["the reinstatement was"]),
    "iem": (2, ROI | {"circular": 180, "target": "angle", "model": "iem"}, {}, ["angular error", "reconstruction"]),
    "by": (2, TWO_ROIS | {"by": "context"}, {}, ["the level old alone", "(new minus old)"]),
    "compare": (2, ROI, {"compare": "other"}, ["minus that of the analysis other"]),
    "covariates": (5, TWO_ROIS, {"covariate": ["group", "age"], "power": True},
                   ["effect of age", "for patient (n = 3", "80% power"]),
    "across": (0, {}, ROI | {"cv": "subject", "space": golden_inputs.SPACE, "permutations": 19}, ["outlier"]),
}  # fmt: skip
CHECK_PHRASES = {
    **{"spacing": "close in time", "balance": "balance of the", "order": "order of the trials"},
    **{"random_runs": "share within runs", "design_noise": "pure noise", "equidistance": "fit to an RSA model"},
    **{"item_order": "related order", "control_roi": "decoding in a control region(?! at)", "motion": "head motion"},
    **{"nuisance": "another variable", "neighbours": "other events of a trial", "timing": "timing of the onsets"},
    **{"prestimulus": "before the event", "control_times": "at some time point", "robustness": "analysis choices"},
    **{"below_chance": "below chance", "exchangeability": "exchangeable", "coverage": "outside the brain"},
    **{"degenerate": "always predicts", "covariates": "also differ in motion", "amplitude": "mean response alone"},
    **{"control_effects": "also shows in a control", "compared": "validity of a compared analysis"},
    **{"time_overlap": "neighbouring trials in the time course"},
}
HOSTILE = "\\input{x} 100% $^~&#_ ¶ <b>\"q\"</b> é顔😀α. And {{ 1 }}"  # fmt: skip


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The golden study without response times, with an atlas of seven parcels and a model that is named "model"."""
    golden_inputs.write_inputs(root := tmp_path_factory.mktemp("text"))
    edit_tables(root.glob("bids/sub-*/func/*_events.tsv"), lambda table: table.drop(columns="response_time"))
    x, y, _ = np.indices(golden_inputs.SHAPE) // 2
    golden_inputs.write_volume(root / "atlas_dseg.nii.gz", np.maximum(3 * x + y - 1, 1) * (golden_inputs.PARCELS > 0))
    golden_inputs.write_table(root / "atlas_dseg.tsv", pd.DataFrame({"index": range(1, 8), "name": list("abcdefg")}))
    (root / "ordinal.tsv").rename(root / "model.tsv")
    return root


def run_level(inputs, output_directory, level, options):
    def expand(value):
        if isinstance(value, list):
            return list(map(expand, value))
        return value.replace("{}", str(inputs)) if isinstance(value, str) else value

    options = {name: expand(value) for name, value in options.items()}
    bidsmvpa.run(inputs / "bids", output_directory, level, nprocs=1, no_report=True, **options)


@pytest.fixture(scope="module", params=KINDS)
def analysis(request, inputs):
    """The name of a kind, and its stored results with the group's last. The subjects and some options are drawn."""
    count, options, group_options, _ = KINDS[kind := request.param]
    rng = np.random.default_rng([SEED, *kind.encode()])
    labels = sorted(rng.choice(golden_inputs.SUBJECTS, count, replace=False).tolist())
    drawn = {"seed": int(rng.integers(1000)), "permutations": int(rng.integers(39, 60)), "random_runs": 0}
    if "compare" in group_options:  # The two analyses also make a study.
        (inputs / kind / "logs").mkdir(parents=True, exist_ok=True)
        (inputs / kind / "logs/study.json").write_text(json.dumps({"names": ["mvpa", "other"], "checksum": ""}))
    if labels:
        selection = {"participant_label": labels, "space": golden_inputs.SPACE}
        run_level(inputs, inputs / kind, "participant", drawn | selection | options)
    if "compare" in group_options:
        run_level(inputs, inputs / kind, "participant", drawn | selection | options | {"name": "other", "model": "gnb"})
        run_level(inputs, inputs / kind, "group", {"name": "other", "participant_label": labels})
    run_level(inputs, inputs / kind, "group", group_options | ({"participant_label": labels} if labels else {}))
    return kind, [bidsmvpa.load(inputs / kind, subject=label) for label in [*labels, None]]


@pytest.fixture(scope="module")
def texts(analysis):
    """The sentences and the tables of the group, and of its first participant."""
    _, analyses = analysis
    pairs = [(PaperText(part, "html"), Tables(part[-1], part[:-1] or part)) for part in (analyses, analyses[:1])]
    return [(split_sentences(text.methods + text.results), tables) for text, tables in pairs]


def list_named_checks(sentences, opening):
    text = " ".join(sentence for sentence in sentences if re.search(opening, sentence))
    return {name for name, phrase in CHECK_PHRASES.items() if re.search(phrase, text)}


def plant_errors(sentence):
    """Yield ``sentence`` once for each of its numbers, with the last digit of that number changed."""
    for match in re.finditer(NUMBER, sentence):
        yield f"{sentence[: match.end() - 1]}{(int(match[0][-1]) + 5) % 10}{sentence[match.end() :]}"


def test_each_number_is_that_of_its_table_cell(texts):
    for sentences, tables in texts:
        context = {}
        assert [sentence for sentence in sentences if not tables.is_true(sentence, context)] == []


def test_a_wrong_number_in_any_position_is_found(texts):
    for sentences, tables in texts:
        context = {}
        for sentence in sentences:
            assert [wrong for wrong in plant_errors(sentence) if tables.is_true(wrong, dict(context))] == []
            tables.is_true(sentence, context)


@pytest.mark.parametrize("analysis", ["regions"], indirect=True)
def test_the_numbers_of_another_region_are_found(texts):
    for sentences, tables in texts:
        swapped = [one.replace("strong", "weak") for one in sentences if one.startswith("In the region strong, the v")]
        assert [tables.is_true(sentence, {}) for sentence in swapped] == [False]


@pytest.mark.parametrize("analysis", ["compare"], indirect=True)
def test_each_number_of_a_study_is_that_of_its_table_cell(analysis, inputs):
    root, tables = inputs / "compare", {}
    for name in ("mvpa", "other"):
        *members, group = (bidsmvpa.load(root, name, results.subject) for results in analysis[1])
        group.tables["study"] = read_tsv(root / "study.tsv")
        tables[name] = Tables(group, members)
    blocks = re.findall(r'(?s)<div class="paste">(.*?)</div>', (root / "index.html").read_text())
    paragraphs = re.findall(r"(?s)<p>(?:For the analysis (\w+): )?(.*?)</p>", "".join(blocks))
    assert "".join(blocks).count("study-corrected p") == 2
    for scope, paragraph in paragraphs:
        for name, sentence in itertools.product([scope] if scope else tables, split_sentences([paragraph])):
            assert tables[name].is_true(sentence, {}), sentence
            assert [wrong for wrong in plant_errors(sentence) if tables[name].is_true(wrong, {})] == []


def test_the_results_cover_what_the_methods_describe(analysis, texts):
    text = " ".join(texts[0][0])
    assert [phrase for phrase in KINDS[analysis[0]][3] if phrase not in text] == []


def test_the_methods_name_exactly_the_checks_that_ran(analysis, texts):
    for (sentences, _), analyses in zip(texts, (analysis[1], analysis[1][:1])):
        checks = pd.concat([results.checks for results in analyses])
        expected = set(checks.query("status != 'not_run'")["check"])
        assert list_named_checks(sentences, "alidity checks (also )?examined") == expected


def test_the_methods_name_exactly_the_alternatives_that_were_tested(texts):
    sentences, tables = texts[1]
    rows = tables.tables.get("nuisance", pd.DataFrame(columns=["nuisance", "role", "kind"]))
    rows = rows.query("role != 'restating' and kind != 'phase'")
    names = rows["nuisance"].mask(rows["kind"] == "events", "other events").str.replace("_", " ").unique()
    actual = re.findall(r"The alternative explanations? (?:was|were) ([^.]+)", " ".join(sentences))
    assert actual == ([join_words(names)] if len(names) else [])


@pytest.mark.parametrize(("status", "verb"), [("fail", "failed on"), ("warn", "warned"), ("inconclusive", "were inc")])
def test_the_results_name_exactly_the_checks_with_a_problem(texts, status, verb):
    for sentences, tables in texts:
        checks = tables.results.checks
        assert list_named_checks(sentences, f"checks {verb}") == set(checks["check"][checks["status"] == status])


def test_no_word_is_doubled_and_no_singular_has_a_plural(texts):
    text = " ".join(sentence for sentences, _ in texts for sentence in sentences)
    faults = r"(?i)\b([a-z]+) \1\b|\b((?<![\d.,])(?<!to )1 (?!was)[a-z]+s|nan|response times?)\b|\w\[|(\w+) in \3 "
    assert re.findall(faults, text) == []


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
def test_the_latex_compiles_with_special_characters_in_every_name(analysis, inputs, tmp_path):
    kind, analyses = analysis
    analyses = [bidsmvpa.load(inputs / kind, subject=results.subject) for results in analyses]
    for results in analyses:
        names = {name: f"{name} {HOSTILE}" for name in ("strong", "a", "control", "cat", "model", "animacy")}
        for key in list(results.tables):
            columns = results.tables[key].columns.intersection(["region", "first", "second", "model", "parcel"])
            results.tables[key][columns] = results.tables[key][columns].astype(object).replace(names)
        results.metadata.regions = [names.get(name, name) for name in results.metadata.regions]
        results.settings["target"] = HOSTILE
    for name, content in render_citation_files(analyses).items():
        (tmp_path / name).write_text(content, "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "CITATION"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-1000:]
    process = subprocess.run(["bibtex", "CITATION"], cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert "Warning" not in process.stdout
    assert process.returncode == 0
    assert r"\textbackslash{}input\{x\} 100\% \$" in (tmp_path / "CITATION.tex").read_text("utf-8")


@pytest.mark.parametrize("analysis", ["time"], indirect=True)
def test_a_small_test_of_generalisation_is_not_attributed_to_the_time_course(analysis):
    assert list(analysis[1][-1].metadata.min_p) == ["balanced accuracy at each pair of a training and a test time"]


def test_every_check_has_its_text():
    assert set(CHECKS) - {path.stem for path in BOILERPLATE.glob("checks/*.j2")} == set()


def test_a_sentence_of_some_participants_stays_in_its_position():
    versions = {"sub-a": ["We ran. Runs were shuffled. It worked."], "sub-b": ["We ran. Runs were kept. It worked."]}
    expected = "We ran. For sub-a, runs were shuffled. For sub-b, runs were kept. It worked."
    assert merge_paragraphs(versions) == [expected]


@pytest.mark.parametrize("analysis", ["regions"], indirect=True)
def test_a_range_covers_only_the_participants_of_its_sentence(analysis, inputs):
    first, second = (bidsmvpa.load(inputs / "regions", subject=results.subject) for results in analysis[1][:2])
    vars(second.metadata).update(exhaustive=True, permutations=23, permuted="whole runs", samples=1)
    text = " ".join(PaperText([first, second], "md").methods)
    assert "There were 1 to 48 samples from 4 runs" in text
    assert f"For {first.prefix}, the score was tested against {first.metadata.permutations} permutations" in text
    assert f"For {second.prefix}, the score was tested against all 23 other arrangements" in text


@pytest.mark.parametrize(("count", "expected"), [(0, "0 runs"), (1, "1 run"), (1000, "1,000 runs")])
def test_a_noun_agrees_with_its_count(count, expected):
    assert format_count(count, "run") == expected
