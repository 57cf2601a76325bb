"""The test of alternative explanations, on planted flaws and on true effects in the same designs."""

import numpy as np
import pandas as pd
import pytest

import bidsmvpa
from benchmarks.calibration.generator import scanner
from benchmarks.calibration.generator.studies import make_runs
from bidsmvpa.group.aggregation import aggregate_results
from bidsmvpa.inference.attribution import Attribution, PairMask
from bidsmvpa.options import Settings
from bidsmvpa.samples.events.derived import iter_derived_columns
from bidsmvpa.simulate.simulation import convolve_events

VOXEL_COUNT = 60
CLASSES = np.array(["a", "b"])


def analyse_study(draw_run, seed=0, run_count=6, hrf_delay=0.0, recode=None, **options):
    """`draw_run(rng)` returns a run's events and each event's amplitudes. `recode` changes only the events table."""
    rng = np.random.default_rng(seed)
    tables, amplitudes = zip(*(draw_run(rng) for _ in range(run_count)))
    recorded = [(recode or pd.DataFrame.copy)(table) for table in tables]
    texts = [
        table.astype(object).fillna("n/a").astype(str).assign(**table[["onset", "duration"]]) for table in recorded
    ]
    runs = make_runs(texts, rng)
    series = [
        convolve_events(run.times - hrf_delay, table) @ values + rng.standard_normal((len(run.times), VOXEL_COUNT))
        for run, table, values in zip(runs, tables, amplitudes)
    ]
    settings = Settings.from_options(permutations=99, random_runs=0, seed=seed, **options)
    inputs = scanner.load_samples(
        scanner.make_design(runs, settings), series, settings, {"r": np.arange(VOXEL_COUNT)}, {}
    )
    return scanner.analyse_samples(inputs, settings.method)


def get_check(results, name):
    return results.checks.set_index("check").loc[name]


def draw_patterns(count, size):
    return size * np.random.default_rng(count).standard_normal((count, VOXEL_COUNT))


def make_trials(labels, **columns):
    onsets = 12 + 8.0 * np.arange(len(labels))
    return pd.DataFrame({"onset": onsets, "duration": 2.0, "trial_type": CLASSES[labels], **columns})


def make_recorded_run_factory(source, size=1.2):
    """Every run records a hand, a press, a size and an image. The BOLD depends on `source` alone."""

    def draw_run(rng):
        images = rng.permutation(24) % 12
        labels = images % 2
        hands = labels ^ (rng.random(24) < 0.2)
        is_pressed = rng.random(24) < np.where(labels, 0.9, 0.2)
        sizes = np.where(labels, rng.normal(0, 0.5, 24), rng.choice([-1.5, 1.5], 24) + rng.normal(0, 0.7, 24))
        events = make_trials(
            labels, hand=np.array(["left", "right"])[hands], image=[f"{index}.png" for index in images]
        )
        events = events.assign(latency=np.where(is_pressed, rng.lognormal(0, 0.3, 24), np.nan), size=sizes)
        codes = {
            "class": labels,
            "hand": hands,
            "latency": is_pressed * 1,
            "size": (abs(sizes) < 0.8) * 1,
            "image": images,
        }
        return events.assign(code=labels + 1), draw_patterns(12, size)[codes[source]]

    return draw_run


@pytest.mark.parametrize("source", ["hand", "latency", "size", "image"])
def test_an_unnamed_column_that_carries_the_effect_fails(source):
    results = analyse_study(make_recorded_run_factory(source))
    assert results.evidence == "above_chance"
    assert results.validity == "fail"
    assert f"The column {source} alone" in get_check(results, "nuisance")["message"]
    rows = results.tables["nuisance"].query("status == 'fail'")
    assert set(rows["nuisance"]) == {source}
    assert rows["retained"].abs().min() < 0.35


def test_a_true_effect_survives_associated_columns():
    results = analyse_study(make_recorded_run_factory("class"))
    assert results.validity == "pass"
    assert "restate the target, and are no alternative: code" in get_check(results, "nuisance")["message"]
    assert results.tables["nuisance"]["retained"].to_numpy() == pytest.approx(1, abs=0.25)


def test_a_true_effect_survives_strong_item_patterns():
    def draw_run(rng):
        images = rng.permutation(24) % 12
        amplitudes = draw_patterns(12, 2.0)[images] + draw_patterns(2, 3.0)[images % 2]
        return make_trials(images % 2, image=images), amplitudes

    assert analyse_study(draw_run).validity == "pass"


def test_holding_items_out_removes_their_effect():
    results = analyse_study(make_recorded_run_factory("image"), item="image")
    assert results.evidence == "not_detected"
    assert results.validity != "fail"


def test_a_named_column_that_restates_the_class_fails():
    assert analyse_study(make_recorded_run_factory("class"), nuisance=("code",)).validity == "fail"


def recode_columns(events, seed):
    """Rename every optional column, give its levels other words or integers, and change the unit of quantities."""
    rng = np.random.default_rng(seed)
    recoded = events[["onset", "duration", "trial_type"]].copy()
    for column in ("hand", "image", "latency", "size", "code"):
        name = "".join(rng.choice(list("abcdefgh"), 8))
        if column in ("latency", "size"):
            numbers = (events[column] * rng.choice([1000, -2]) + 7).astype(object)
            recoded[name] = numbers.fillna([np.nan, "none", -9999][rng.integers(3)])
            continue
        levels = sorted(events[column].unique())
        codes = rng.permutation(50)[: len(levels)].tolist()
        spellings = [codes, [f"k{code}" for code in codes], [np.nan, *codes[1:]]][rng.integers(3)]
        recoded[name] = events[column].map(dict(zip(levels, spellings)))
    return recoded


@pytest.mark.parametrize("seed", range(10))
def test_renaming_and_recoding_columns_changes_no_status(seed):
    draw_run = make_recorded_run_factory(["class", "hand", "latency", "size", "image"][seed % 5], 0.5 + seed / 10)
    expected = analyse_study(draw_run, seed, 4)
    actual = analyse_study(draw_run, seed, 4, recode=lambda events: recode_columns(events, seed))
    assert list(actual.checks["status"]) == list(expected.checks["status"])


def test_a_gap_that_depends_on_the_class_fails():
    def draw_run(rng):
        labels = rng.permutation(40) % 2
        gaps = rng.uniform(3, 5, 40) + 3 * labels
        events = make_trials(labels).assign(onset=12 + np.cumsum(gaps) - gaps, duration=1.0)
        return events, np.tile(draw_patterns(1, 7.0), (40, 1))

    results = analyse_study(draw_run, run_count=8, hrf_delay=-1.0)
    assert results.evidence == "above_chance"
    assert get_check(results, "nuisance")["status"] == "fail"
    assert get_check(results, "nuisance")["message"].startswith("The gap between events")


def test_an_event_that_follows_one_class_is_not_passed():
    def draw_run(rng):
        trials = make_trials(rng.permutation(24) % 2)
        feedback = trials[trials["trial_type"] == "b"].assign(
            onset=lambda rows: rows["onset"] + 2, trial_type="feedback"
        )
        return pd.concat([trials, feedback]), np.outer(np.arange(36) >= 24, draw_patterns(1, 4.0))

    results = analyse_study(draw_run, hrf_delay=-1.5, classes=("a", "b"))
    assert results.evidence == "above_chance"
    assert "'feedback' events" in get_check(results, "nuisance")["message"]
    assert results.validity in ("warn", "fail")


def make_phase_run_factory(phase_column, class_column):
    def draw_run(rng):
        labels, phases = np.repeat(rng.permutation(12) % 2, 3), np.array(["cue", "delay", "probe"] * 12)
        onsets = (10 + 30.0 * np.arange(12)[:, None] + [0, 2.5, 14.5]).ravel()
        columns = {
            "onset": onsets,
            "duration": [2.0, 12.0, 2.0] * 12,
            phase_column: phases,
            class_column: CLASSES[labels],
        }
        return pd.DataFrame(columns), draw_patterns(2, 2.0)[labels] * (phases == "cue")[:, None]

    return draw_run


@pytest.mark.parametrize(("phase", "target"), [("trial_type", "kind"), ("step", "kind"), ("step", "trial_type")])
def test_a_leak_from_the_cue_fails_whatever_its_column(phase, target):
    results = analyse_study(
        make_phase_run_factory(phase, target), hrf_delay=1.5, target=target, where=(f"{phase}=delay",)
    )
    assert results.evidence == "above_chance"
    assert get_check(results, "neighbours")["status"] == "fail"
    assert "cue" in get_check(results, "neighbours")["message"]


def test_training_on_the_cue_that_leaks_into_the_test_fails():
    sides = {"train": ("step=cue",), "test": ("step=delay",)}
    results = analyse_study(make_phase_run_factory("step", "trial_type"), hrf_delay=1.5, **sides)
    assert results.evidence == "above_chance"
    assert get_check(results, "neighbours")["status"] == "fail"


@pytest.mark.parametrize(("source", "expected"), [("hand", "fail"), ("class", "pass")])
def test_the_group_decides_what_its_participants_cannot(source, expected):
    draw_run = make_recorded_run_factory(source, 0.55)
    subjects = {str(seed): analyse_study(draw_run, seed, 3) for seed in range(12)}
    assert sum(get_check(results, "nuisance")["status"] == expected for results in subjects.values()) < 9
    group = aggregate_results(subjects, 199, 0)
    assert get_check(group, "nuisance")["status"] == expected
    retained = group.tables["nuisance"].set_index("nuisance")["retained"]["hand"]
    assert retained == pytest.approx(float(source == "class"), abs=0.3)


def test_the_previous_trials_reward_is_an_alternative():
    def draw_run(rng):
        rewards = rng.integers(2, size=25)
        stays = rewards[:-1] ^ (rng.random(24) < 0.15)
        return make_trials(stays, reward=rewards[1:]), draw_patterns(2, 1.2)[rewards[:-1]]

    results = analyse_study(draw_run)
    assert results.validity == "fail"
    assert "reward of the previous trial" in get_check(results, "nuisance")["message"]


def test_the_combination_of_two_columns_is_an_alternative():
    rng = np.random.default_rng(0)
    cues, targets = rng.integers(2, size=(2, 144))
    y, X = (cues == targets) ^ (rng.random(144) < 0.2), rng.standard_normal((144, VOXEL_COUNT))
    X += draw_patterns(2, 0.3)[cues ^ targets]
    results = bidsmvpa.decode(X, y, np.arange(144) // 24, nuisance={"cue": cues, "target": targets}, permutations=99)
    assert results.validity == "fail"
    assert "cue with target" in get_check(results, "nuisance")["message"]


@pytest.mark.parametrize("circular", [None, 180])
def test_a_numeric_target_in_other_units_raises_nothing(circular):
    def draw_run(rng):
        values = rng.uniform(0, 180, 24).round(1)
        copy = (np.radians(values) + np.pi / 2) % np.pi if circular else (values - values.mean()) / values.std()
        amplitudes = np.c_[np.sin(np.radians(2 * values)), values / 90] @ draw_patterns(2, 1.5)
        return make_trials(np.zeros(24, int), value=values, copy=copy), amplitudes

    results = analyse_study(draw_run, target="value", **{"circular": circular} if circular else {"regress": True})
    assert results.evidence == "above_chance"
    assert results.validity == "pass"


def make_slider_run_factory(source, is_discrete=False, size=0.2):
    """A slider starts at random, and is moved to a rating."""

    def draw_run(rng):
        rating, start = rng.uniform(0, 10, (2, 24)).round(0 if is_discrete else 1)
        codes = {
            "difference": [rating - start],
            "sum": [rating + 1.5 * start],
            "rating": [rating],
            "both": [rating, 2 * start],
        }[source]
        events = make_trials(np.zeros(24, int), rating=rating, start=40 * start + 100)
        return events, np.transpose(codes) @ draw_patterns(len(codes), size)

    return draw_run


@pytest.mark.parametrize(
    ("source", "is_discrete", "expected"),
    [("difference", False, "warn"), ("sum", True, "warn"), ("rating", False, "pass"), ("both", False, "pass")],
)
def test_a_combination_of_the_target_and_a_column_is_an_alternative(source, is_discrete, expected):
    results = analyse_study(make_slider_run_factory(source, is_discrete), target="rating", regress=True)
    assert results.scores["evidence"][0] == "above_chance"
    assert get_check(results, "nuisance")["status"] == expected


def test_a_named_column_without_values_is_reported():
    X, y = np.random.default_rng(0).standard_normal((24, 5)), np.arange(24) % 2
    results = bidsmvpa.decode(X, y, np.arange(24) // 8, nuisance={"effort": np.full(24, np.nan)}, permutations=0)
    assert get_check(results, "nuisance")["status"] == "not_run"
    assert get_check(results, "nuisance")["message"].endswith(": effort.")


def test_an_explanation_at_one_time_point_is_found():
    rng = np.random.default_rng(0)
    runs, y = np.repeat(np.arange(6), 24), np.concatenate([rng.permutation(24) % 2 for _ in range(6)])
    hands = y ^ (rng.random(144) < 0.15)
    X = rng.standard_normal((144, 20, 60))
    X[:, :, 30] += 0.9 * np.outer(hands, rng.standard_normal(20))
    results = bidsmvpa.decode_over_time(X, y, runs, nuisance={"hand": hands}, permutations=99, random_runs=0)
    assert results.validity in ("warn", "fail")


def test_unchecked_names_the_checks_that_did_not_run():
    results = analyse_study(make_recorded_run_factory("class"))
    skipped = results.checks.query("status == 'not_run'")["check"]
    assert results.scores["unchecked"][0].split(",") == list(skipped)
    assert "control_roi" in list(skipped)
    assert f"Not checked: {', '.join(skipped)}." in " ".join(repr(results).split())


def test_the_loss_equals_a_regression_over_pairs():
    rng = np.random.default_rng(0)
    runs, sides, factor = np.repeat(np.arange(4), 10), np.arange(40) % 2, rng.standard_normal((40, 7))
    y = np.linalg.qr(rng.standard_normal((40, 1)))[0]
    basis = np.linalg.qr(y + 0.2 * rng.standard_normal((40, 2)))[0]
    mask = PairMask.from_groupings(runs, sides)
    attribution = Attribution.from_regressors(y, basis, np.arange(40), mask, 36, 0.99)
    actual = attribution.estimate(factor, mask.multiply(factor, attribution.vectors)).value
    is_pair = (runs[:, None] != runs) & (sides[:, None] != sides)
    data, classes, fitted = ((part @ part.T)[is_pair] for part in (factor, y, basis @ basis.T @ y))
    slope = np.linalg.lstsq(np.c_[classes, fitted], data)[0][0]
    assert actual == pytest.approx(data @ classes - slope * classes @ classes)


def test_a_near_copy_of_many_classes_is_tested_as_a_category():
    def draw_run(rng):
        labels = rng.permutation(24) % 6
        sites = np.where((labels > 0) & (rng.random(24) < 0.2), rng.integers(1, 6, 24), labels)
        events = make_trials(labels % 2, site=sites)
        return events.assign(trial_type=np.array(list("abcdef"))[labels]), draw_patterns(6, 1.2)[sites]

    results = analyse_study(draw_run, run_count=3)
    assert set(results.tables["nuisance"].query("nuisance == 'site'")["kind"]) == {"levels", "items"}
    assert get_check(results, "nuisance")["status"] in ("warn", "fail")


def test_a_column_that_is_missing_in_most_of_one_class_is_raised_with_a_sample_per_run():
    def draw_run(rng):
        labels = rng.permutation(24) % 2
        is_missing = (labels == 0) & (rng.random(24) < 0.9)
        events = make_trials(labels, latency=np.where(is_missing, np.nan, rng.random(24)))
        return events, draw_patterns(2, 1.2)[is_missing * 1]

    assert get_check(analyse_study(draw_run, run_count=3, samples="condition"), "nuisance")["status"] in (
        "warn",
        "fail",
    )


def test_items_that_every_sample_averages_are_not_claimed_to_be_ruled_out():
    finding = get_check(analyse_study(make_recorded_run_factory("class"), samples="condition"), "nuisance")
    assert finding["message"].endswith("are no alternative: code, image.")


def test_a_column_that_is_constant_within_runs_has_no_previous_trial():
    runs = np.repeat(np.arange(8), 10)
    basis = (runs % 2 - 0.5)[:, None]
    assert not list(iter_derived_columns({"session": (runs % 4, runs % 4.0)}, basis, runs, np.arange(80)))


@pytest.mark.parametrize("samples", ["auto", "condition"])
def test_shared_fillers_and_random_values_of_items_raise_no_alarm(samples):
    frequencies = np.random.default_rng(1).normal(size=48).round(3)

    def draw_run(rng):
        words = rng.permutation(48)[:24]
        images = [f"{word % 12}.png" for word in words]
        events = make_trials(words % 2, image=["n/a", "filler", *images[2:]], frequency=frequencies[words])
        return events, draw_patterns(2, 0.6)[words % 2]

    finding = get_check(analyse_study(draw_run, run_count=8, samples=samples), "nuisance")
    assert finding["status"] not in ("warn", "fail")
