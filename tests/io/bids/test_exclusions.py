"""Every cell of an exclusion file is understood, or the file is rejected."""

import pytest

from bidsmvpa.errors import BidsMvpaError
from bidsmvpa.io.tables.exclusions import Exclusions

SUBJECTS = [{"sub": "02"}, {"sub": "03"}]
RUN = [{"sub": "02", "run": "3"}]


def read_rules(tmp_path, text):
    (tmp_path / "excluded.tsv").write_text(text)
    return list(Exclusions.from_options([str(tmp_path / "excluded.tsv")]).rules)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sub-02, sub-03\n", SUBJECTS),
        ("sub-02\tsub-03\n", SUBJECTS),
        ("02\r\n\r\n03\r\n", SUBJECTS),
        ("pilot\n02\n", [{"sub": "pilot"}, {"sub": "02"}]),
        ("Subjects to exclude\nsub-02  # as in sub-01\n# sub-04\nsub-03\n", SUBJECTS),
        ("participant_id\texclude\nsub-01\tno\nsub-02\tyes\nsub-03\tTRUE\n", SUBJECTS),
        ("Subject,Include\n01,1\n02,0\n03,0\n", SUBJECTS),
        ("sub-02 run-03\n", RUN),
        ("sub-02,run-03\n", RUN),
        ("subject run\n02 3\n", RUN),
        (",subject,run,note_fd\n7,02,3.0,0.9\n", RUN),
        ("name\treason\nsub-02_run-03\tasleep, like sub-04\n", RUN),
        ("subject\trun\n02\t3\n03\t\n", [*RUN, {"sub": "03"}]),
        ("subject\trun\nsub-02_ses-1\t3\n", [{"sub": "02", "ses": "1", "run": "3"}]),
        ("sub-02/ses-1\n", [{"sub": "02", "ses": "1"}]),
        ("sub-02/func/sub-02_run-03_desc-preproc_bold.nii.gz\n", RUN),
        ("subject\trun\tmean_fd\tproblem\n02\t3\t0.95\tfell asleep\n", RUN),
        ("subject\tgroup\n02\tpatient\n03\tcontrol\n", SUBJECTS),
        ("subject\tid\nsub-02\t02\n03\t\n", SUBJECTS),
        ("subject\tname\n02\tsub-02_run-03\n", RUN),
        ("Excessive motion:\nsub-02\nsub-03\n", SUBJECTS),
        ("run\n3\n", [{"run": "3"}]),
        ("subject\trun\n", []),
        ("", []),
    ],
)
def test_file_gives_the_intended_rules(tmp_path, text, expected):
    assert read_rules(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("subject\tbad_run\n02\t3\n", "column 'bad_run'"),
        ("subject\tqc\n01\tpass\n02\tfail\n", "column 'qc'"),
        ("subject\tproblem\n02\tasleep in the last run\n", "column 'problem'"),
        ("subject\tvisit\n02\tbaseline\n", "column 'visit'"),
        ("subject\tmotion\n01\t\n02\tx\n", "column 'motion'"),
        ("subject\tmotion\n01\t0\n02\t1\n", "column 'motion'"),
        ("Included participants\nsub-01\n", "Line 1 .* 'Included'"),
        ("subject\t\treason\n02\t3\tasleep\n", "column 'unnamed 2'"),
        ("subject\texclude\n02\tmaybe\n", "Line 2 .* 'maybe'"),
        ("subject\texclude\n02\t\n", "Line 2 .* yes or no"),
        ("subject\texclude\tinclude\n02\tyes\tyes\n", "Line 2 .* yes or no"),
        ("subject\trun\n02\t3\n\t4\n", "Line 3 .* no subject"),
        ("sub-02\n  run-03\n", "Line 2 .* no subject"),
        ("subject\trun\nsub-02_run-01\t3\n", "both run-1 and run-3"),
        ("subject\trun\n02\t3,4\n", "Line 2 .* '3,4'"),
        ("sub-02 run-03 sub-04\n", "both sub-02 and sub-04"),
        ("sub-02_run-01_run-02\n", "both run-1 and run-2"),
        ("sub-02 3\n", "Line 1 .* '3'"),
        ("sub-02 last run\n", "Line 1 .* 'last'"),
        ("sub-02.run-03\n", "Line 1"),
        ("subject\tname\n02\tAnna Smith\n", "column 'name'.*start its name with note"),
        ("name\tsubject\nAnne-Marie\t02\n", "column 'name'.*start its name with note"),
        ("anna bert\nsub-02\n", "Line 1 .* 'anna bert', which could be a title or labels"),
        ("anna bert\n", "Line 1 .* a title or labels"),
        ("Bad runs\n3\n", "Line 2 .* '3'"),
        ("sub-01\nsubject\trun\n02\t3\n", "Line 2"),
    ],
)
def test_ambiguous_file_is_rejected(tmp_path, text, message):
    with pytest.raises(BidsMvpaError, match=message):
        read_rules(tmp_path, text)


@pytest.mark.parametrize(("value", "expected"), [("sub-02,sub-03", SUBJECTS), ("sub-02 run-03", RUN)])
def test_option_value_is_parsed_like_a_line(value, expected):
    assert list(Exclusions.from_options([value]).rules) == expected
