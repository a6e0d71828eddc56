"""A pretrained encoder that is fine-tuned under a new linear head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedbeat.encoders import ImageEncoder, TextEncoder


class FineTuned(nn.Module):
    """The default network with `--data.encoder NAME --data.finetune true`.

    Args:
        pretrained: The encoder's name, the size of its images and, for a sentence model, True.
            It is taken from the data.
        input_shape: It is taken from the data.
        num_classes: It is taken from the data.
        lr_factor: The encoder's learning rate, as a share of the plan's.
    """

    def __init__(
        self,
        pretrained: tuple[str, int | None] | tuple[str, None, bool],
        input_shape: Sequence[int],
        num_classes: int,
        lr_factor: float = 0.05,
    ) -> None:
        super().__init__()
        name, size, *as_sentence_model = pretrained
        # Vectors of length one would give the new head tiny logits, and so slow its training.
        self.encoder = (
            ImageEncoder(name, size)
            if input_shape
            else TextEncoder(name, any(as_sentence_model), normalize=False)
        )
        self.encoder.lr_factor = lr_factor  # type: ignore[assignment]
        example = (
            torch.zeros(1, *input_shape) if input_shape else torch.ones(1, 2, dtype=torch.long)
        )
        with torch.no_grad():
            self.head = nn.Linear(self.encoder.eval()(example).shape[1], num_classes)
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))
