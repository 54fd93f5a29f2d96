"""A training loop under accelerate."""

import torch
import workload
from accelerate import Accelerator
from torch.utils.data import DataLoader

flags = workload.flag_parser().parse_args()
clock = workload.Clock()
accelerator = Accelerator(cpu=True)
model = workload.perceptron(flags.width)
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=workload.LEARNING_RATE),
    DataLoader(workload.samples(flags), batch_size=workload.BATCH_SIZE, shuffle=True),
)
losses = []
for batch in loader:
    optimizer.zero_grad()
    loss = workload.loss_of(model, batch)
    accelerator.backward(loss)
    optimizer.step()
    losses.append(accelerator.gather(loss.detach()))
    clock.tick()
accelerator.wait_for_everyone()
workload.report({"parameters": workload.flattened(model.parameters()), "losses": losses}, clock)
accelerator.end_training()
