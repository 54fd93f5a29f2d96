"""Trains with Lightning's DDP strategy."""

import lightning
import torch
import workload
from torch.utils.data import DataLoader

flags = workload.flag_parser().parse_args()
clock = workload.Clock()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = workload.perceptron(flags.width)

    def training_step(self, batch):
        loss = workload.loss_of(self.layers, batch)
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_train_batch_end(self, *args):
        clock.tick()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=workload.LEARNING_RATE)


model = Module()
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=workload.WORLD_SIZE,
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_model_summary=False,
    enable_progress_bar=False,
)
trainer.fit(model, DataLoader(workload.samples(flags), batch_size=workload.BATCH_SIZE))
parameters = workload.flattened(model.parameters())
workload.report({"parameters": parameters, "loss": trainer.callback_metrics["loss"]}, clock)
