import io
import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from commands import assert_same_episodes, read_episodes
from demo_files import exported, imported
from PIL import Image
from stores import make_artifact, random_episode

from ctxrl.core.episode import Label
from ctxrl.core.errors import UsageError
from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.lerobot import writing
from ctxrl.datasets.lineage import training_episodes
from ctxrl.datasets.store import Store


@pytest.mark.parametrize("seed", range(4))
def test_an_import_of_an_export_equals_the_original(seed):
    rng = np.random.default_rng(seed)
    episodes = [
        random_episode(
            index,
            outcome,
            steps=int(rng.integers(1, 9)) * (outcome != "error"),
            stride=int(rng.integers(1, 4)),
            task=str(rng.choice(["toy/plain", "toy/away"])),
            frames=seed % 2,
            prompt="schließe <ihn>",
            official_start=[None, 0, 7][index % 3],
        )
        for index, outcome in zip(
            range(3, 40, 7), ["error", "success", "failure", "unknown", "aborted"], strict=False
        )
    ]
    episodes[1].final_obs = {key: rows[0] for key, rows in episodes[1].obs.items()}
    store = Store(make_artifact("store", episodes).path)
    store.label(episodes[2].summary, Label("discarded", "operator"))
    result, _ = imported(exported("store", fill="hold"))
    assert_same_episodes(read_episodes("store"), read_episodes(result["path"]))


def test_an_evaluation_is_still_not_trained_on_after_the_round_trip():
    make_artifact("store", [random_episode(0, evaluation=True)])
    for path in (exported("store"), "store/episodes"):
        with pytest.raises(UsageError, match="is an evaluation"):
            training_episodes([Artifact.open(imported(path)[0]["path"])])


def test_the_robomimic_file_has_a_row_for_every_step_and_no_crashed_episode():
    episodes = [random_episode(0, "failure", 5, stride=2), random_episode(1, "error", 0), random_episode(2)]
    make_artifact("store", episodes)
    with pytest.raises(UsageError, match="--fill hold"):
        exported("store", out="out/a.hdf5")
    assert not list(Path("out").iterdir())
    with h5py.File(exported("store", fill="hold")) as file:
        assert list(file["data"]) == ["demo_0", "demo_2"] and file["data"].attrs["total"] == 11
        assert json.loads(file["data"].attrs["env_args"]).keys() == {"env_name", "type", "env_kwargs"}
        assert file["mask/success"][()].tolist() == [b"demo_2"]
        looks = episodes[0].obs["object"]
        assert np.array_equal(file["data/demo_0/obs/object"], looks[[0, 0, 1, 1, 2]])
        assert np.array_equal(file["data/demo_0/next_obs/object"], looks[[0, 1, 1, 2, 2]])
    with h5py.File(exported("store", successes=True)) as file:
        assert len(file["data"]) == 1


def test_robomimics_own_loader_reads_an_export():
    loader = pytest.importorskip("robomimic.utils.dataset")
    episodes = [
        random_episode(0, "failure", frames=True),
        random_episode(1, frames=True),
        random_episode(2, "error", 0),
    ]
    path = exported(make_artifact("store", episodes).path)
    keys = {"low_dim": ["robot_position", "object"], "rgb": ["front_image"]}
    loader.ObsUtils.initialize_obs_utils_with_obs_specs({"obs": keys})
    arguments = (path, [*keys["low_dim"], *keys["rgb"]], ["actions", "rewards", "dones"])
    assert len(loader.SequenceDataset(*arguments, hdf5_cache_mode="all")) == 12
    sample = loader.SequenceDataset(*arguments, seq_length=2, filter_by_attribute="success")[4]
    np.testing.assert_allclose(sample["actions"], episodes[1].actions[4:], rtol=1e-6)
    assert sample["rewards"].tolist() == sample["dones"].tolist() == [0, 1]
    assert np.array_equal(sample["obs"]["front_image"], episodes[1].obs["front_image"][4:])
    assert np.array_equal(sample["next_obs"]["object"][0], episodes[1].obs["object"][5])


def test_the_lerobot_dataset_holds_every_frame_and_true_statistics(monkeypatch):
    monkeypatch.setattr(writing, "FILES_PER_CHUNK", 2)
    episodes = [
        random_episode(
            index, ["success", "failure"][index % 2], 3 + index, frames=True, prompt=f"try {index % 3}"
        )
        for index in range(5)
    ]
    make_artifact("store", [*episodes, random_episode(9, "error", 0)])
    with pytest.raises(UsageError, match="give --fps"):
        exported("store", format="lerobot")
    root = Path(exported("store", format="lerobot", fps=10))
    info, stats = (json.loads((root / f"meta/{name}.json").read_text()) for name in ("info", "stats"))
    assert (info["total_episodes"], info["total_frames"], info["total_tasks"]) == (5, 25, 3)
    tasks = pq.read_table(root / "meta/tasks.parquet")["task"].to_pylist()
    records = pq.read_table(root / "meta/episodes").to_pylist()
    for episode, record in zip(episodes, records, strict=True):
        part = {key: record[f"data/{key}"] for key in ("chunk_index", "file_index")}
        table = pq.read_table(root / info["data_path"].format(**part))
        rows = [row for row in table.to_pylist() if row["episode_index"] == record["episode_index"]]
        assert table.column_names == list(info["features"])
        assert [row["index"] for row in rows] == list(
            range(record["dataset_from_index"], record["dataset_to_index"])
        )
        np.testing.assert_allclose([row["action"] for row in rows], episode.actions, rtol=1e-6)
        np.testing.assert_allclose(
            [row["observation.state"] for row in rows], episode.obs["robot_position"], 1e-6
        )
        frames = [np.array(Image.open(io.BytesIO(row["observation.images.front"]["bytes"]))) for row in rows]
        assert np.array_equal(frames, episode.obs["front_image"])
        assert (
            rows[2]["timestamp"] == pytest.approx(0.2) and rows[-1]["next.success"] == episode.summary.success
        )
        assert tasks[rows[0]["task_index"]] == episode.summary.prompt
    actions = np.concatenate([episode.actions for episode in episodes])
    for key, expected in {
        "std": actions.std(0),
        "mean": actions.mean(0),
        "q50": np.median(actions, 0),
    }.items():
        np.testing.assert_allclose(stats["action"][key], expected, atol=1e-6)
    np.testing.assert_allclose(stats["observation.images.front"]["mean"], np.full((3, 1, 1), 0.5), atol=0.03)


@pytest.mark.parametrize(
    ("second", "message"),
    [({"frames": True}, "one set of observations"), ({"action_convention": "other"}, "action conventions")],
)
def test_episodes_that_cannot_share_a_dataset_are_refused(second, message):
    make_artifact("store", [random_episode(0), random_episode(1, **second)])
    with pytest.raises(UsageError, match=message):
        exported("store", format="lerobot", fps=5, out="dataset")
    assert [path.name for path in Path().iterdir()] == ["store"]
