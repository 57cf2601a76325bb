"""Reinstatement: does a test trial resemble the training trials of its own item more than those of similar items?"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bidsmvpa.domains import Domain, Regions, Statistic
from bidsmvpa.engine.patterns import Patterns
from bidsmvpa.errors import DataError, UsageError, format_count
from bidsmvpa.inference.sequences import shuffle_within
from bidsmvpa.io.results import Results
from bidsmvpa.io.tables.conditions import resolve_column
from bidsmvpa.measures.measure import Measure, Values
from bidsmvpa.measures.rsa.distances import standardize_patterns
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.model_selection.cross_validation import ColumnScorer, iter_batches, split_sets
from bidsmvpa.model_selection.plan import split_range
from bidsmvpa.records import BOTH, MISSING, Array, Data, FeatureSets, factorize_columns
from bidsmvpa.records.metadata import Metadata

_COLUMNS_PER_BATCH = 128


class Items:
    """The items that can be compared, with their training and test samples.

    A *group* has the items that were trained on in the same runs and classes. Only those are exchangeable.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        table, name = evaluation.samples.table, str(evaluation.method.reinstatement)
        names, sides = table[resolve_column(table, name, "--reinstatement")].to_numpy(), table["side"].to_numpy()
        if (sides == BOTH).any():
            raise UsageError("--reinstatement needs trials that match only one of --train and --test. Keep them apart.")
        if (unit := evaluation.samples.metadata.unit) in ("block", "class and run", "volume"):
            raise UsageError(f"--reinstatement needs a sample for each event, not each {unit}. Pass --samples lss.")
        train = np.flatnonzero((sides == "train") & (names != MISSING))
        cells = factorize_columns(evaluation.plan.layout.chunk, evaluation.plan.target.codes)
        groups = pd.Series(cells[train]).groupby(names[train]).agg(frozenset)
        groups = groups[groups.duplicated(keep=False)]
        self.names, self.groups = groups.index, factorize_columns(groups)
        self.codes = self.names.get_indexer(names)  # By sample; -1 if it is left out.
        self.train, self.test = (np.flatnonzero((sides == side) & (self.codes >= 0)) for side in ("train", "test"))
        self.omitted_count = int(np.count_nonzero(sides == "test")) - len(self.test)
        if not len(self.test):
            raise DataError(
                f"--reinstatement {name} needs items that occur under both --train and --test, and that share their "
                "class and training run with another item. There is none. Check the column and --target."
            )


class Reinstatement(Measure):
    """It is tested by permuting the training items within their groups."""

    methods_template = """
        For reinstatement, each trial in which {{ words.describe_conditions(settings.test) }} was correlated (Pearson)
        with the trials of the same {{ settings.reinstatement | column }} in which
        {{ words.describe_conditions(settings.train) }}, and its mean correlation with the other items of their class
        and run was subtracted{{ ", after removing each run's mean" if settings.normalize == "run" }}.
        {% if settings.permutations and not in_group %}The mean over trials was tested by permuting those items within
        each class and run.{% endif %}"""
    uses_model = True

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__(evaluation)
        self._items = Items(evaluation)

    @classmethod
    def list_statistics(cls, metadata: Metadata) -> list[Statistic]:
        return [Statistic("reinstatement", "reinstatement", bounds=(-2, 2), group_test="sign_flip")]

    def describe_score(self) -> tuple[str, str]:
        return "reinstatement", "the training items within each class and run"

    def estimate_memory(self) -> tuple[float, float]:
        sample_count, largest = len(self.evaluation.samples.table), self.evaluation.regions.sizes.max()
        return 8 * sample_count * (sample_count + self.evaluation.method.permutations), 24 * sample_count * largest

    def iter_values(self, domain: Domain, data: Data, sets: FeatureSets) -> Iterator[dict[str, Values]]:
        items, method, layout = self._items, self.evaluation.method, self.plan.layout
        data, sets = domain.replace_training_samples(self.evaluation, data, sets)
        trial_values = self.evaluation.reinstatements[domain.name, sets.names[:1]] = []
        indices, trials = np.arange(len(items.names)), np.arange(len(items.test))
        shuffles = shuffle_within(indices, items.groups, method.permutations, self.plan.seeds("reinstatement"))
        orders = np.vstack([indices, shuffles])
        matches = trials * len(indices) + orders[:, items.codes[items.test]]  # Shape (columns, test trials).
        is_member, is_peer = items.codes[items.train, None] == indices, items.groups[:, None] == items.groups
        sizes = is_peer.sum(axis=0)
        contrasts = is_member / is_member.sum(axis=0) @ ((np.diag(sizes) - is_peer) / (sizes - 1))
        groups = factorize_columns(layout.chunk, layout.side) if method.normalize == "run" else None

        def prepare(set_indices: Array) -> ColumnScorer:
            patterns = standardize_patterns(Patterns(data.versions[0], sets.pad_indices(set_indices), groups))
            values = (patterns[..., items.test].mT @ patterns[..., items.train] @ contrasts).reshape(len(patterns), -1)
            first = {"trials": values[:, matches[0], None]}
            return lambda columns: {"score": values[:, matches[columns]].mean(2)} | ({} if columns.start else first)

        batches = split_sets(sets.sizes * len(layout.chunk) + len(trials) * (len(indices) + _COLUMNS_PER_BATCH))
        ranges = split_range(len(orders), _COLUMNS_PER_BATCH)
        for batch in iter_batches(prepare, batches, lambda _: ranges, self.evaluation.executor, "Reinstatement"):
            trial_values.extend(() if domain.is_map else batch["trials"][..., 0])
            yield dict.fromkeys(("score", "reinstatement"), Values(batch["score"]))

    def add_outputs(self, results: Results) -> None:
        items = self._items
        trials = pd.DataFrame({"sample": items.test, "item": items.names[items.codes[items.test]]})
        table = pd.DataFrame({"region": self.evaluation.regions.names}).join(trials, how="cross")
        values = self.evaluation.reinstatements[Regions.name, self.evaluation.regions.names[:1]]
        results.tables["reinstatementtrials"] = table.assign(reinstatement=np.concatenate(values))
        results.descriptions["reinstatementtrials"] = "The reinstatement of each test trial."
        if items.omitted_count:
            cause = "the item has no training trial, or no other item of its class and run"
            self.notes.append(f"No reinstatement for {format_count(items.omitted_count, 'test trial')}: {cause}.")


MEASURE = Reinstatement
