import numpy as np
import pandas as pd
import pytest
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import fedbeat as fb
from fedbeat.data.readers.dispatch import read
from tests.runs import assert_same_weights, fit

METHOD = fb.FedAvg(fb.Plan(rounds=1))


@pytest.fixture
def frame():
    random, count = np.random.default_rng(0), 90
    columns = {
        "dose": np.where(np.arange(count) % 9, random.normal(size=count).round(2), np.nan),
        "visits": pd.array([1, None, 3] * 30, "Int64"),
        "ward": pd.Categorical(random.choice(["A", "B"], count)),
        "smokes": random.random(count) < 0.5,
        "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(99, size=count), "D"),
        "client": np.arange(count) % 2,
        "label": random.choice(["ill", "well"], count),
    }
    return pd.DataFrame(columns, pd.Index([f"p{row}" for row in range(count)], name="id"))


def test_a_frame_trains_predicts_and_audits_as_its_file_does(frame):
    frame.to_csv("d.csv")
    run, from_file = fit(METHOD, frame, "MLP"), fit(METHOD, "d.csv", "MLP")
    assert_same_weights(run, from_file)
    assert fb.Predictor(run)(frame) == fb.Predictor(from_file)("d.csv")
    assert fb.audit(run, frame).rows == fb.audit(from_file).rows
    with pytest.raises(fb.UserError, match="Python object"):
        fb.audit(run)
    with pytest.raises(fb.UserError, match="its samples or labels are not the same"):
        fit(METHOD, frame.assign(dose=frame.dose + 1), "MLP", run_dir=run.path)


def test_a_frames_rows_take_verdicts_and_a_frame_can_be_the_test_data(frame):
    fb.audit(fit(METHOD, frame, "MLP"), frame).write("audit.csv")
    pd.read_csv("audit.csv")[:1].assign(corrected="drop").to_csv("review.csv", index=False)
    data = fb.FederatedData(frame, test=frame[:20], holdout=0, corrections="review.csv")
    run = fit(METHOD, data, "MLP")
    assert sum(run.data["description"]["sizes"].values()) == 89
    assert run.test_accuracy is not None


def test_a_comparison_tells_two_frames_apart(frame):
    settings = {"all": fb.FederatedData(frame), "half": fb.FederatedData(frame[:44])}
    comparison = fb.compare([METHOD], settings, "MLP", run_dir="both", seeds=[0], workers=1)
    descriptions = [entry.run.data["description"] for entry in comparison.entries]
    assert [sum(each["sizes"].values()) + each["held_out"] for each in descriptions] == [90, 44]


def test_a_frame_is_read_under_epsilon(frame):
    data = fb.FederatedData(frame[["dose", "client", "label"]], classes=["ill", "well"])
    assert fit(METHOD, data, "MLP", trainer={"privacy": fb.Privacy(epsilon=8)}).has_epsilon


def test_a_column_of_mixed_types_is_read_as_its_cells_would_be():
    source = read(pd.DataFrame({7: [1.5, "n/a", 2, None], "label": list("abab")}))
    values = source.x.values[:, 0] + source.x.columns[0].origin
    np.testing.assert_array_equal(values, [1.5, np.nan, 2, np.nan])


def test_what_a_data_module_has_in_vain_is_named(caplog):
    class Module(LightningDataModule):
        def train_dataloader(self):
            dataset = TensorDataset(torch.eye(4), torch.arange(4))
            return DataLoader(dataset, sampler=SubsetRandomSampler([0, 1]))

        val_dataloader = train_dataloader

    read(Module())
    assert "Not used: val_dataloader, sampler." in caplog.text
