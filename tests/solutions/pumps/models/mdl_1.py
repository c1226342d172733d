from models.utils import zero_linear
from torch import nn


class Net(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.head = zero_linear(len(cfg.sensors))

    def forward(self, batch):
        logits = self.head(batch["input"])[:, 0]
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch["target"].float())
        return {"loss": loss if self.training else loss.item(), "logits": logits, "pump": batch["pump"]}
