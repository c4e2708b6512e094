import json
import math
from collections import Counter

import pytest

from verl_plugins.errors import BadInput
from verl_plugins.evaluation import summarise
from verl_plugins.files import write_whole
from verl_plugins.run import checkpoints
from verl_plugins.run.folder import claim, is_full
from verl_plugins.run.logs import StepLog, read_log
from verl_plugins.run.metrics import action_entropy
from verl_plugins.verifiers import Verdict


def test_a_resumed_log_has_each_step_once_and_keeps_what_it_replaced(tmp_path):
    path = tmp_path / "metrics.jsonl"
    log = StepLog(path, None)
    for step in range(5):
        log.append(step, [{"data": {}}])
    with path.open("a") as file:
        file.write('{"step": 5, "da')
    assert len(list(read_log(path))) == 5
    StepLog(path, resume_after=2).append(3, [{"data": {"new": 1}}])
    assert [row["step"] for row in read_log(path)] == [0, 1, 2, 3]
    assert (tmp_path / "metrics.superseded.jsonl").read_text().count("\n") == 3


def test_only_committed_checkpoints_are_chosen_and_pruned(tmp_path):
    for step in (2, 4, 10):
        checkpoints.commit(checkpoints.begin(tmp_path, step), {"at": step}, keep=2)
    unfinished = checkpoints.begin(tmp_path, 12)
    (tmp_path / checkpoints.TRACKER).write_text("12")  # verl writes it before Ballast commits
    assert [checkpoints.read_state(each)["at"] for each in checkpoints.complete(tmp_path)] == [4, 10]
    with pytest.raises(BadInput, match="never finished"):
        checkpoints.read_state(unfinished)


def test_a_stock_verl_checkpoint_resumes_without_state(tmp_path):
    (tmp_path / "global_step_7").mkdir()
    (tmp_path / checkpoints.TRACKER).write_text("7")
    assert [checkpoints.read_state(each) for each in checkpoints.complete(tmp_path)] == [None]


def test_a_newer_format_is_refused(tmp_path):
    folder = checkpoints.begin(tmp_path, 1)
    (folder / checkpoints.STATE).write_text(json.dumps({"version": 99}))
    with pytest.raises(BadInput, match="newer"):
        checkpoints.read_state(folder)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def breaks():
        yield "half"
        raise OSError("disk full")

    write_whole(tmp_path / "file", ["old"])
    with pytest.raises(OSError, match="disk full"):
        write_whole(tmp_path / "file", breaks())
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("file", "old")]


def test_action_entropy():
    assert action_entropy(Counter("abcdefg")) == pytest.approx(math.log(7))
    assert action_entropy(Counter({"a": 114, **Counter("bcdefg")})) == pytest.approx(0.29, abs=0.01)


def test_evaluation_figures():
    won, lost, broken = Verdict(1, metrics={"cost": 4}), Verdict(0.5, metrics={"cost": 0}), Verdict.unscorable("down")
    report = summarise([("a", [won, won]), ("a", [won, lost]), ("b", [lost, broken])], k=2, success=0.9)
    assert (report["pass@1"], report["pass^2"], report["cost"], report["unscorable"]) == (0.5, 0.5, 2, 1)
    assert report["kinds"]["a"]["pass@1"] == 0.75
    assert report["intervals"]["pass^2"] == pytest.approx((0.095, 0.905), abs=1e-3)


def test_unfinished_checkpoints_are_removed_and_no_others(tmp_path):
    checkpoints.commit(checkpoints.begin(tmp_path, 2), {}, keep=None)
    (checkpoints.begin(tmp_path, 4) / "actor").mkdir()
    (tmp_path / "global_step_1").mkdir()  # stock verl's
    checkpoints.remove_unfinished(tmp_path)
    assert sorted(each.name for each in tmp_path.glob("global*")) == ["global_step_1", "global_step_2"]


def test_a_folder_has_one_writer(tmp_path):
    with claim(tmp_path), pytest.raises(BadInput, match="another run is writing"):
        claim(tmp_path, patience_s=0)
    claim(tmp_path, patience_s=0).close()


def test_a_full_disk_is_told_from_other_errors(tmp_path):
    with pytest.raises(OSError) as full, open("/dev/full", "wb", buffering=0) as file:
        file.write(b"x")
    assert is_full(tmp_path, RuntimeError(f"wrapped: {full.value}")) and not is_full(tmp_path, OSError("other"))
