"""A participant-level exclusion reaches the group level and the methods text, until it is undone."""

import shutil

import bidsmvpa


def test_later_exclusion_is_not_pooled_until_it_is_undone(analysed_study, command, rerun):
    output_dir = command(analysed_study, level="group").root
    assert "A later job excluded sub-03" in rerun("--exclude", "sub-03").log
    assert "sub-03:" not in (output_dir / "logs/CITATION.md").read_text()
    assert len(bidsmvpa.load(output_dir, subject="03").scores) == 2
    outcome = command(analysed_study, "--overwrite", level="group")
    assert set(outcome.read_table("subjects", directory="group")["subject"]) == {"01", "02"}
    rerun(subject="03")
    assert command(analysed_study, level="group").get_score(directory="group")["n_subjects"] == 3
    assert "We excluded" not in (output_dir / "logs/CITATION.md").read_text()


def test_subject_excluded_from_the_start_is_in_the_methods(analysed_study, command, rerun, tmp_path):
    shutil.rmtree(tmp_path / "out/sub-03")
    citation_path = rerun("--exclude", "sub-03", subject="03").root / "logs/CITATION.md"
    assert "We excluded sub-03." in citation_path.read_text()
    outcome = command(analysed_study, level="group")
    assert "missing" not in outcome.log
    assert bidsmvpa.load(outcome.root).metadata.excluded == ["sub-03"]


def test_refused_job_and_other_analysis_exclude_no_subject(analysed_study, command, rerun):
    assert command(analysed_study, "--exclude", "sub-03", "--model", "gnb").code == 73
    rerun("--exclude", "sub-03", "--name", "other")
    assert command(analysed_study, level="group").get_score(directory="group")["n_subjects"] == 3
