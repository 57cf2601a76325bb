"""Build and validate outer and inner folds from a scheme, with cross-classification and unseen items."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bidsmvpa.errors import BidsMvpaError, DataError, UsageError, format_hint, format_list
from bidsmvpa.model_selection.schemes import resolve_scheme
from bidsmvpa.model_selection.schemes.run import LeaveRunsOut
from bidsmvpa.model_selection.schemes.scheme import Scheme, assign_stratified, group_across_classes, to_folds
from bidsmvpa.model_selection.schemes.segment import add_gaps
from bidsmvpa.records import TEST, TRAIN, UNUSED, Array, InnerFolds, Layout, Target
from bidsmvpa.records.cells import parse_numbers
from bidsmvpa.records.codes import Seeds, factorize_columns, is_constant_within

_MAX_ITEM_GROUPS = 5
_VALUES_PER_MERGED_FOLD = 5
_MAX_INNER_FOLDS = 20
_FALLBACK_INNER_FOLDS = 5  # For one run, or for more than _MAX_INNER_FOLDS.


def has_sides_in_same_run(layout: Layout) -> bool:
    """Return whether a run has samples of both sides of a cross-classification."""
    return not is_constant_within(layout.side, layout.chunk)


def assign_item_groups(items: Array, codes: Array, rng: np.random.Generator) -> Array:
    """Return each sample's random group of items, stratified by class if each item belongs to one class."""
    item_classes = np.zeros(items.max() + 1, int)
    if is_constant_within(codes, items):
        item_classes[items] = codes
    count = min(_MAX_ITEM_GROUPS, int(np.bincount(item_classes).min()))
    if count < 2:
        raise UsageError("--item needs two items or more in each class. Choose a column that varies within classes.")
    return assign_stratified(item_classes, count, rng)[items]


def _split_by_items(folds: Array, item_groups: Array) -> Array:
    """Repeat each fold for each group of items, which it then tests on and never trains on."""
    allowed = np.where(item_groups == np.arange(item_groups.max() + 1)[:, None], TEST, TRAIN)
    return _drop_empty_folds(np.where(folds[:, None] == allowed, allowed, UNUSED).reshape(-1, len(item_groups)))


def merge_for_correlation(folds: Array, codes: Array, side: Array, keeps_folds: bool = False) -> tuple[Array, Array]:
    """Return the folds and strata for a numeric target that varies too little within runs to be correlated there.

    Pooled predictions are anticorrelated with the target, since holding out a high value lowers the training mean. So
    folds are merged until each tests several values. With ``keeps_folds``, folds with too few are pooled instead.
    """
    is_test = folds == TEST
    value_count = sum(len(np.unique(codes[mask])) for mask in is_test)
    step = len(folds) if keeps_folds else min(len(folds), max(value_count // _VALUES_PER_MERGED_FOLD, 2))
    merged = np.array([np.where(is_test[k::step].any(axis=0), TEST, folds[k::step].min(axis=0)) for k in range(step)])
    if (is_test.sum(axis=0) > 1).any() or min(len(np.unique(codes[fold == TEST])) for fold in merged) < 3:
        if keeps_folds:
            return folds, side
        raise UsageError(
            "The target hardly varies within runs, so it is correlated within folds. That needs a scheme that tests "
            "each sample once, such as --cv run or subject, and six or more runs or participants with different values."
        )
    return merged.astype(np.int8), factorize_columns((merged == TEST).argmax(axis=0), side)


def _drop_empty_folds(folds: Array) -> Array:
    return folds[(folds == TEST).any(axis=1)].astype(np.int8)


def _can_train(folds: Array) -> bool:
    return bool((folds == TRAIN).sum(axis=1).min() >= 2)


@dataclass(frozen=True)
class FoldRule:
    """A scheme with the constraints of a design. It builds folds of shape (folds, samples) for any labels."""

    scheme: Scheme
    layout: Layout
    seeds: Seeds
    has_classes: bool
    both_ways: bool = False
    item_groups: Array | None = None
    intact_groups: tuple[str, ...] = ()  # Which of "family" and "session" the outer folds never split.
    has_one_class_per_run: bool = False
    should_merge_folds: bool = False  # See merge_for_correlation.
    test_only: Array | None = None  # A mask of the samples that are never trained on.
    roles: Array | None = None  # If the sides of a cross-classification overlap: TRAIN, TEST or their sum, by sample.

    def make_outer_folds(self, codes: Array) -> Array:
        """Return the scheme's folds for the labels ``codes``, restricted to the allowed sides and to unseen items."""
        is_crossed = self.layout.side.any()
        roles = np.where(self.layout.side, TEST, TRAIN) if is_crossed else self.roles
        is_default = isinstance(self.scheme, LeaveRunsOut) and self.scheme.k is None
        if is_crossed and is_default and not has_sides_in_same_run(self.layout):
            folds = to_folds(np.array([self.layout.side == 1, self.layout.side == 0]))
        else:
            folds = self.scheme.make_folds(self.layout, codes.astype(int) * self.has_classes)
        if roles is not None:
            directions = [roles, TRAIN + TEST - roles] if self.both_ways else [roles]
            is_allowed = [(roles == TRAIN + TEST) | (folds == direction) for direction in directions]
            folds = _drop_empty_folds(np.concatenate([np.where(mask, folds, UNUSED) for mask in is_allowed]))
        if self.test_only is not None:
            folds = np.where(self.test_only & (folds == TRAIN), np.int8(UNUSED), folds)
        return folds if self.item_groups is None else _split_by_items(folds, self._group_items(codes))

    def make_permuted_folds(self, codes: Array, roles: Array | None, column: int) -> Array:
        """Return the outer folds for one column of the permuted ``codes`` and ``roles``."""
        return replace(self, roles=None if roles is None else roles[:, column]).make_outer_folds(codes[:, column])

    def make_inner_folds(self, fold: Array, codes: Array, strata: Array) -> InnerFolds:
        """Split the training set of ``fold``, with the grouping, gaps and balance of the outer folds."""
        train = np.flatnonzero(fold == TRAIN)
        groups = self._group_inner_units(train, codes[train])
        if is_single_run := not groups.any():  # Hold out contiguous segments of whole blocks.
            train = self.layout.order[fold[self.layout.order] == TRAIN]
            blocks = factorize_columns(self.layout.block[train])
            blocks = blocks if blocks.any() else np.arange(len(train))
            groups = factorize_columns(blocks * _FALLBACK_INNER_FOLDS // (blocks.max() + 1))
        folds = np.zeros((groups.max() + 1, len(fold)), np.int8)
        folds[:, train] = TRAIN
        folds[groups, train] = TEST
        if is_single_run and not self.scheme.shuffles and _can_train(spaced := add_gaps(folds, self.layout)):
            folds = spaced
        if self.item_groups is not None:
            item_folds = _split_by_items(folds, self._group_inner_items(train, codes))
            folds = item_folds if _can_train(item_folds) else folds
        if self.should_merge_folds:
            folds, strata = merge_for_correlation(folds, codes, self.layout.side)
        return InnerFolds(folds, strata)

    def _group_items(self, codes: Array) -> Array:
        """Return the item groups. If whole items are permuted, they are regrouped as for the observed labels."""
        assert self.item_groups is not None and self.layout.item is not None
        if self.has_classes and is_constant_within(codes, self.layout.item):
            return assign_item_groups(self.layout.item, codes, self.seeds("items"))
        return self.item_groups

    def _group_inner_units(self, train: Array, codes: Array) -> Array:
        """Return the inner fold that tests each training sample, or all 0 for a single run."""
        for name in (*self.intact_groups, "chunk"):
            groups = factorize_columns(getattr(self.layout, name)[train])
            if groups.any():
                break
        if self.has_one_class_per_run and groups.any():
            members = self.layout.subject[train] if name == "family" else None
            groups = group_across_classes(groups, factorize_columns(codes), members)
        return groups if groups.max() < _MAX_INNER_FOLDS else groups % _FALLBACK_INNER_FOLDS

    def _group_inner_items(self, train: Array, codes: Array) -> Array:
        assert self.layout.item is not None
        groups = np.zeros(len(codes), int)
        groups[train] = factorize_columns(self._group_items(codes)[train])
        if not groups.any():  # The training set has one group of items, which is split again if possible.
            classes = factorize_columns(codes[train] * self.has_classes)
            items = factorize_columns(self.layout.item[train])
            with suppress(UsageError):
                groups[train] = assign_item_groups(items, classes, self.seeds("items"))
        return groups


def validate_folds(rule: FoldRule, table: pd.DataFrame, target: Target, folds: Array | None = None) -> None:
    """Reject folds that are too small or miss a class. Without ``folds``, reject only classes with a single sample."""
    if folds is not None and (not len(folds) or not (folds == TEST).any(axis=1).all() or not _can_train(folds)):
        raise UsageError("This scheme leaves a fold with too few samples to train or test on. Choose another --cv.")
    if not rule.has_classes:
        return
    if folds is not None and (untested := np.setdiff1d(target.codes, target.codes[(folds == TEST).any(axis=0)])).size:
        raise UsageError(f"No fold tests the class {target.classes[untested[0]]!r}. Choose another --cv.")
    is_untrainable = np.bincount(target.codes) < 2 if folds is None else _find_untrainable(folds, target.codes)
    if not (names := [target.classes[code] for code in np.flatnonzero(is_untrainable)]):
        return
    rows = table[target.codes == is_untrainable.argmax()]
    has_files = "source" in table and table["source"].nunique() > 1
    prefix, column = ("", "source") if has_files else ("the run ", "chunk")
    location = f"{'once, in' if len(rows) == 1 else 'in'} {prefix}{format_list(rows[column].unique(), 3)}"
    details = format_hint(names[0], set(target.classes) - set(names))
    if names[1:]:
        details += f" The same holds for {format_list(names[1:], 5)}."
    if len(names) > 5 and not np.isnan(parse_numbers(target.classes)).any():
        details += " If the target is a quantity, use --regress."
    raise DataError(
        f"The class {names[0]!r} occurs only {location}, so no fold that tests it can train on it.{details} Correct "
        "the label, choose another --target, or use --classes to select or merge classes, as in first=A,B or "
        f"first=1..48. {_format_scheme_hint(rule, target.codes)}"
    )


def _find_untrainable(folds: Array, codes: Array) -> Array:
    trainable = [np.intersect1d(codes[fold == TRAIN], codes[fold == TEST]) for fold in folds]
    return ~np.isin(np.arange(codes.max() + 1), np.concatenate([[], *trainable]))


def _format_scheme_hint(rule: FoldRule, codes: Array) -> str:
    """Suggest a scheme only if its folds train and test on every class, which a single sample rules out."""
    if np.bincount(codes).min() > 1:
        for cv in ("run", "segment:5", "block"):
            with suppress(BidsMvpaError):
                if not _find_untrainable(replace(rule, scheme=resolve_scheme(cv)).make_outer_folds(codes), codes).any():
                    return f"Or use --cv {cv}."
    return "Another --cv is no remedy."
