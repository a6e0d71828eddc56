import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.noise import compact_logits
from fedbeat.noise.compact_logits import compress_logits, expand_logits
from tests.own import read_rows


@pytest.mark.parametrize("classes", [2, 100, 101, 3000])
def test_the_label_and_the_likeliest_class_keep_their_probabilities(classes):
    random = torch.Generator().manual_seed(classes)
    logits = 5 * torch.randn(50, classes, generator=random)
    labels = torch.randint(classes, (50,), generator=random)
    before, after = (
        logits.softmax(1),
        expand_logits(compress_logits(logits, labels), classes).softmax(1),
    )
    assert torch.equal(before.argmax(1), after.argmax(1))
    for chosen in labels[:, None], before.argmax(1, keepdim=True):
        torch.testing.assert_close(
            after.gather(1, chosen), before.gather(1, chosen), atol=0, rtol=1e-4
        )


@pytest.mark.slow
def test_with_many_classes_a_run_is_smaller_and_its_audit_is_the_same(cli, monkeypatch):
    random, true = np.random.default_rng(0), np.arange(960) % 120
    x = 3 * random.normal(size=(120, 4))[true] + random.normal(size=(960, 4))
    np.savez("rows.npz", x=x, y=np.where(random.random(960) < 0.2, random.permutation(true), true))
    sizes, audits = [], []
    for name in ("abridged", "whole"):
        trainer = fb.FederatedTrainer(devices=1, progress=False)
        run = trainer.fit(fb.Auto(), fb.FederatedData("rows.npz", clients=2), run_dir=name)
        assert cli("audit", name, "--output", f"{name}.csv")[0] == 0
        sizes.append(sum(each.stat().st_size for each in run.path.glob("blend/clients/*/*")))
        audits.append([(row["row"], row["suggested"]) for row in read_rows(f"{name}.csv")])
        monkeypatch.setattr(compact_logits, "MAX_CLASSES_FOR_FULL_T", 120)
    assert sizes[0] < sizes[1] / 2
    assert audits[0][:100] == audits[1][:100]
