"""`run_rsa` and `--no-decoding`: the first model's fit is the score, and no classifier runs."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import squareform
from scipy.stats import permutation_test, spearmanr

import bidsmvpa
from bidsmvpa.errors import BidsMvpaError
from tests.helpers import as_volumes, write_betas
from tests.measures.test_rsa import compute_white_distances

Y, RUNS = np.tile(np.arange(12), 4), np.repeat(np.arange(4), 12)
SIZES = np.array([1, 2, 3, 5, 8, 13, 21, 22, 24, 27, 31, 36.0])
SIZE_MODEL = np.abs(SIZES - SIZES[:, None])
RIVAL = SIZES + 8 * np.random.default_rng(0).standard_normal(12)


def draw_patterns(seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((48, 30)) + np.outer(SIZES[Y] / 20, rng.standard_normal(30))


@pytest.fixture(autouse=True)
def _forbid_classifiers(monkeypatch):
    monkeypatch.delattr("bidsmvpa.model_selection.pipeline.Pipeline._prepare_tuned")


def test_the_first_models_fit_is_the_score_and_a_rival_adds_nothing():
    X = draw_patterns()
    results = bidsmvpa.run_rsa(X, Y, RUNS, {"size": SIZE_MODEL, "rival": RIVAL[Y]}, permutations=199)
    assert results.score == pytest.approx(spearmanr(compute_white_distances(X, Y, RUNS), squareform(SIZE_MODEL))[0])
    assert (results.evidence, results.validity) == ("above_chance", "pass")
    assert list(results.fits["p"] <= 0.05) == [True, True]
    assert list(results.fits["partial_p"] <= 0.05) == [True, False]
    assert "Spearman correlation with size" in repr(results)


def test_a_labelled_model_in_any_order_equals_an_array_and_a_column():
    labelled = pd.DataFrame(SIZE_MODEL).iloc[::-1, np.roll(np.arange(12), 3)]
    models = [SIZE_MODEL, labelled, SIZES[Y]]
    scores = [bidsmvpa.run_rsa(draw_patterns(), Y, RUNS, {"m": model}, permutations=0).score for model in models]
    assert scores == pytest.approx([scores[0]] * 3)


def test_distances_without_a_model_are_not_tested():
    results = bidsmvpa.run_rsa(draw_patterns(), Y, RUNS)
    assert results.score == pytest.approx(results.rdm["distance"].mean())
    assert results.evidence == "untestable"


def test_items_that_are_shown_once_are_compared_between_runs():
    results = bidsmvpa.run_rsa(draw_patterns(), np.arange(48), RUNS, {"size": SIZES[Y]}, "correlation", 99)
    assert results.rdm["distance"].count() == 6 * 12**2
    assert results.evidence == "above_chance"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": [SIZE_MODEL]}, "takes a dict"),
        ({"models": {"m": SIZE_MODEL[1:]}}, "a row and a column for each of the 12 classes"),
        ({"models": {"m": -SIZE_MODEL}}, "^The model m has a diagonal above"),
        (
            {
                "X": draw_patterns()[:36],
                "y": np.arange(36) % 9,
                "runs": np.arange(36) // 9,
                "models": {"m": np.arange(36)},
            },
            "for each pair",
        ),
        ({"y": np.arange(48)}, "--distance correlation"),
        ({"distance": "euclidean"}, "crossnobis"),
    ],
)
def test_bad_arguments_are_rejected(arguments, message):
    with pytest.raises(BidsMvpaError, match=message):
        bidsmvpa.run_rsa(**{"X": draw_patterns(), "y": Y, "runs": RUNS, **arguments})


@pytest.mark.parametrize("options", [[], ["--rsa", "--pairwise"], ["--rsa", "--model", "svm"]])
def test_no_decoding_rejects_what_needs_a_classifier(command, tmp_path, options):
    betas = write_betas(tmp_path, {"1": (as_volumes(draw_patterns()), Y, RUNS)})
    result = command(tmp_path, "--betas", betas, "--no-decoding", *options)
    assert result.code
    assert "--no-decoding" in result.log


def test_the_group_tests_partial_fits_against_their_baselines_in_regions_and_maps(command, tmp_path):
    betas = write_betas(tmp_path, {str(seed): (as_volumes(draw_patterns(seed)), Y, RUNS) for seed in range(5)})
    table = pd.read_csv(betas, sep="\t")
    table.assign(size=np.tile(SIZES[Y], 5), rival=np.tile(RIVAL[Y], 5)).to_csv(betas, sep="\t", index=False)
    command(tmp_path, "--betas", betas, "--rsa", "column:size", "column:rival", "--no-decoding", "--searchlight", 100)
    result = command(tmp_path, level="group")
    rows = pd.concat([bidsmvpa.load(result.root, subject=str(seed)).fits[1:] for seed in range(5)])
    effects = (rows["partial_rho"] - rows["partial_null_mean"]).to_numpy()
    expected = permutation_test([effects], np.mean, permutation_type="samples", alternative="greater").pvalue
    assert bidsmvpa.load(result.root).fits["partial_p"][1] == pytest.approx(expected)
    assert result.read_map("partialrivalp", directory="group") == pytest.approx(expected)
    assert result.read_map("partialrivalscore", directory="group") == pytest.approx(
        rows["partial_rho"].mean(), abs=1e-4
    )


def test_no_decoding_rejects_train_and_test_without_reinstatement(command, tmp_path):
    betas = write_betas(tmp_path, {"1": (as_volumes(draw_patterns()), Y, RUNS)})
    result = command(tmp_path, "--betas", betas, "--rsa", "--no-decoding", "--train", "run=0,1", "--test", "run=2,3")
    assert "only --reinstatement uses --train" in result.log


def test_group_tables_keep_their_rows_if_a_model_has_no_partial_fit(command, tmp_path):
    betas = write_betas(tmp_path, {str(seed): (as_volumes(draw_patterns(seed)), Y, RUNS) for seed in range(2)})
    columns = {"rival": RIVAL, "size": SIZES, "area": 2 * SIZES}
    table = pd.read_csv(betas, sep="\t").assign(**{name: np.tile(values[Y], 2) for name, values in columns.items()})
    table.to_csv(betas, sep="\t", index=False)
    options = ["--betas", betas, "--no-decoding", "--rsa", *(f"column:{name}" for name in columns)]
    command(tmp_path, *options)
    command(tmp_path, *options, "--distance", "correlation", "--name", "other")
    results = bidsmvpa.load(command(tmp_path, "--compare", "other", level="group").root)
    contrasts = results.tables["contrastfits"]
    assert contrasts["model"].tolist() == list(columns)
    assert contrasts["partial_difference"].notna().tolist() == [True, False, False]
    assert results.fits["n_subjects"].tolist() == [2, 2, 2]
    assert results.scores["ci_high"][0] == results.fits["ci_high"][0] == 1


def test_a_model_whose_symmetries_keep_p_above_alpha_is_untestable():
    y, runs = np.tile(np.arange(4), 6), np.repeat(np.arange(6), 4)
    X = np.random.default_rng(0).standard_normal((24, 30)) + 3 * (y[:, None] // 2)
    results = bidsmvpa.run_rsa(X, y, runs, {"halves": np.array(list("aabb"))[y]})
    assert results.p > 0.05
    assert results.evidence == "untestable"
