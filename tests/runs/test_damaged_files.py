"""A flipped bit in a checkpoint is refused, and nothing in a checkpoint or a run folder is ever run as code."""

import io
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support.launching import refusal_of
from support.ranks import RankFailed, config_from, layout, train
from support.runs import SCHEDULE, STEPS
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

from megatron_easyppo.cluster.parallel_map import on_threads
from megatron_easyppo.commands import train as train_command
from megatron_easyppo.commands.evaluate.command import evaluate
from megatron_easyppo.commands.report.page import report
from megatron_easyppo.episodes.array_pickles import pickled, read_pickles
from megatron_easyppo.episodes.saved_lines import read_batch
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs import checkpoints
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.last_save import require_last_save
from megatron_easyppo.runs.resume import ResumePoint
from megatron_easyppo.weights import checksums
from megatron_easyppo.weights.checksums import CHECKSUMS, verify_model
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.storage import MegatronWeights
from megatron_easyppo.weights.table import EMBEDDING


@pytest.fixture
def resumable(settings):
    return settings | SCHEDULE | {"run.steps": STEPS + 1}


@pytest.fixture
def latest(resumable, unbroken):
    return RunFolder(shutil.copytree(unbroken, resumable["run.dir"])).checkpoint(STEPS)


def flip_a_bit(path, share=0.5):
    content = bytearray(path.read_bytes())
    content[int(share * (len(content) - 1))] ^= 1
    path.write_bytes(content)


def verified(settings):
    config = config_from(settings)
    point = ResumePoint.find(config, ModelFolder(settings["model.path"]))
    point.verify_checksums(config, on_threads)
    return point


def test_a_flipped_bit_in_any_file_is_refused_and_so_is_a_missing_file(resumable, latest):
    files = [path for path in latest.rglob("*") if path.is_file()]
    assert {".metadata", "__0_0.distcp", "checkpoint.json", "tokenizer.json", CHECKSUMS} <= {p.name for p in files}
    for path in files:
        whole = path.read_bytes()
        for share in (0, 0.25, 0.5, 0.75, 1, None):
            path.unlink() if share is None else flip_a_bit(path, share)
            with pytest.raises(UserError, match="step_000005 is damaged"):
                verified(resumable)
            path.write_bytes(whole)
    assert verified(resumable).path == latest


def test_the_refusal_says_how_to_fall_back_on_the_checkpoint_before(resumable, latest):
    flip_a_bit(latest / "critic/__0_0.distcp")
    error = refusal_of(resumable)
    assert "critic/__0_0.distcp does not match" in error and "go back to step_000004" in error
    subprocess.run(error.splitlines()[-1], shell=True, check=True)
    require_last_save(RunFolder(resumable["run.dir"]))
    assert verified(resumable).progress.step == 4


@pytest.mark.parametrize(
    ("command", "key", "part"),
    [
        (train_command.train, "run.fork", "critic"),
        (train_command.train, "critic.path", "critic"),
        (train_command.train, "model.path", "actor"),
        (evaluate, "model.path", "actor"),
    ],
)
def test_no_job_starts_from_flipped_weights(resumable, latest, tmp_path, command, key, part):
    flip_a_bit(latest / part / "__0_0.distcp")
    error = refusal_of(resumable | {key: latest, "run.dir": tmp_path / "new"}, command)
    assert f"{part}/__0_0.distcp does not match" in error


def test_one_model_can_be_rescued_from_a_checkpoint_whose_other_is_damaged(latest):
    flip_a_bit(latest / "critic/__0_0.distcp")
    verify_model(ModelFolder(latest))
    with pytest.raises(UserError, match="does not match its checksum"):
        verify_model(ModelFolder(latest, critic=True))


def log_what_is_hashed(job):
    original = checksums.file_checksum

    def logging(path):
        with Path(job.config.run.dir, f"hashed_by_{job.world.rank}").open("a") as log:
            print(path.name, file=log)
        return original(path)

    checkpoints.file_checksum = checksums.file_checksum = logging


def test_each_rank_hashes_the_tensors_that_it_saves_and_any_rank_can_find_damage(settings):
    settings |= layout(pipeline=2) | {"eval.every": 0}
    train(settings | {"run.steps": 1}, log_what_is_hashed)
    for rank in range(2):
        hashed = (settings["run.dir"] / f"hashed_by_{rank}").read_text().split()
        assert [name for name in hashed if name.endswith(".distcp")] == [f"__{rank}_0.distcp"] * 2
    for rank in range(2):  # neighbours in the list of files, so each is verified by another rank
        flip_a_bit(path := settings["run.dir"] / f"checkpoints/step_000001/actor/__{rank}_0.distcp")
        with pytest.raises(RankFailed, match=f"{path.name} does not match"):
            train(settings)
        flip_a_bit(path)


class Payload:
    """Creates a folder when it is unpickled without restriction."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def payload(tmp_path):
    payload = Payload(tmp_path / "has_run")
    pickle.loads(pickle.dumps(payload))
    payload.path.rmdir()
    yield payload
    assert not payload.path.exists()


@pytest.mark.parametrize("place", ["the index", "a tensor", "a tensor that the index calls an object"])
def test_a_checkpoint_runs_no_code(latest, payload, place):
    """Checksums are no defence, as whoever writes the payload can write them too."""
    index = pickle.loads((latest / "actor/.metadata").read_bytes())
    if place == "the index":
        index.planner_data = payload
    else:
        torch.save(payload, saved := io.BytesIO())
        (latest / "actor/payload.distcp").write_bytes(saved.getvalue())
        location = index.storage_data[MetadataIndex(EMBEDDING, (0, 0))]
        vars(location).update(relative_path="payload.distcp", offset=0, length=saved.tell())
        if place != "a tensor":  # which torch's own loader unpickles without restriction
            index.state_dict_metadata[EMBEDDING].__class__ = BytesStorageMetadata
            index.storage_data[MetadataIndex(EMBEDDING)] = location
    (latest / "actor/.metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(UserError, match="is damaged"):
        MegatronWeights(latest / "actor").read(EMBEDDING)


def test_a_recent_batch_runs_no_code(tmp_path, payload):
    for content in ([{"text": payload}], [np.array([payload])], [np.dtype(object)]):
        (path := tmp_path / "step_000001.pickle").write_bytes(pickled(content))
        with pytest.raises(UserError, match="is not a saved batch"):
            read_batch(path, 1, 259)


def test_arrays_and_numpys_numbers_are_read_back(tmp_path):
    data = [np.arange(3, dtype=">i4"), np.array([True, False]), np.zeros(0), np.float32(0.5), np.True_]
    (tmp_path / "data.pickle").write_bytes(2 * pickled(data))
    np.testing.assert_equal(list(read_pickles(tmp_path / "data.pickle")), [data, data])


def test_a_report_does_not_import_the_code_that_a_run_names(latest, tmp_path):
    run = latest.parents[1]
    (code := tmp_path / "code.py").write_text(f"open({str(tmp_path / 'has_run')!r}, 'w')")
    config = (run / "config.yaml").read_text()
    for setting in ("estimator: gae", "loss: ppo", "loss: mse", "name: math"):
        assert setting in config
        config = config.replace(setting, f"{setting.split()[0]} {code}:own")
    (run / "config.yaml").write_text(config)
    report([run], None)
    assert (run / "report.html").exists() and not (tmp_path / "has_run").exists()


def test_convert_refuses_flipped_weights_of_a_checkpoint_and_of_a_converted_folder(latest, model, tmp_path):
    convert(ModelFolder(model), converted := tmp_path / "converted")
    for source in (latest, converted):
        flip_a_bit(source / "actor/__0_0.distcp")
        with pytest.raises(UserError, match="is damaged"):
            convert(ModelFolder(source), tmp_path / "export")
    assert not (tmp_path / "export").exists()
