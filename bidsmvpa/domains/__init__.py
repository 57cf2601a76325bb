"""The domains: the feature sets over which a measure is computed, with their coordinates, tests and storage."""

from bidsmvpa.domains.domain import GROUP_NULL_SIZE, Domain, ResultBuilder, Statistic, StatisticResult, SubjectValues
from bidsmvpa.domains.searchlight import Searchlight
from bidsmvpa.domains.tabular import Regions, TabularDomain
from bidsmvpa.domains.time import TimeCourses

DOMAINS: tuple[type[Domain], ...] = (Regions, TimeCourses, Searchlight)
