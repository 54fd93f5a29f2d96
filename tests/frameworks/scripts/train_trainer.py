"""Trains and evaluates with Hugging Face's Trainer."""

import torch
import workload
from llama import VOCABULARY, random_llama
from transformers import Trainer, TrainerCallback, TrainingArguments

flags = workload.flag_parser().parse_args()
clock = workload.Clock()


class Tick(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        clock.tick()


model = random_llama(flags.width)
texts = torch.randint(VOCABULARY, (flags.steps * workload.WORLD_SIZE, 16))
dataset = [{"input_ids": text, "labels": text} for text in texts]
arguments = TrainingArguments(
    output_dir="trainer",
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    per_device_train_batch_size=1,
    max_steps=flags.steps,
    optim="sgd",
    learning_rate=workload.LEARNING_RATE,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=dataset, callbacks=[Tick()])
trainer.train()
evaluation = trainer.evaluate(dataset[:8])["eval_loss"]
parameters = workload.flattened(model.parameters())
workload.report({"parameters": parameters, "evaluation": evaluation}, clock)
