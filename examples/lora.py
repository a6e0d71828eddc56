"""Fine-tune a Hugging Face text model through LoRA, and correct wrong labels on the way.

Only the adapters and the head travel after the first round. It needs the extra `encoders`, and
`pip install peft`. The file has the columns `text` and `label`, and perhaps `client`:

    python examples/lora.py texts.csv
"""

import sys
from collections.abc import Sequence
from typing import Any

from peft import LoraConfig, inject_adapter_in_model

import fedbeat as fb

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class LoRA(fb.FineTuned):
    """The frozen `--data.encoder`, with low-rank adapters in its attention, under a linear head.

    Args:
        pretrained: It is taken from the data.
        input_shape: It is taken from the data.
        num_classes: It is taken from the data.
        rank: The rank of each adapter.
    """

    def __init__(
        self, pretrained: Any, input_shape: Sequence[int], num_classes: int, rank: int = 8
    ) -> None:
        super().__init__(pretrained, input_shape, num_classes, lr_factor=1.0)
        # peft knows the attention layers of common models. For others, give `target_modules`.
        config = LoraConfig(r=rank, lora_alpha=2 * rank)
        inject_adapter_in_model(config, self.encoder.model)  # This freezes the model's own weights.


def main(source: str, model: str = MODEL) -> None:
    data = fb.FederatedData(source, encoder=model, finetune=True)
    method = fb.JointTransition(
        warmup=fb.Plan(rounds=2, batch_size=16, optimizer="Adam", lr=0.003),
        joint=fb.Plan(rounds=3, batch_size=16, optimizer="Adam", lr=0.003, schedule="cosine"),
    )
    # By its class path, which the run stores so that `predict` can build the network again.
    run = fb.FederatedTrainer().fit(method, data, "lora.LoRA", run_dir="runs/lora")
    for row in run.metrics:
        print(
            f"{row['stage']} {row['round']}: {row['bytes_down']:,.0f} bytes down, "
            f"{row['bytes_up']:,.0f} up"
        )
    print(fb.Predictor(run)(["Shares rose after the bank cut its rates."]))


if __name__ == "__main__":
    main(*sys.argv[1:])
