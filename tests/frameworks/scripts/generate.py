"""Generates text with transformers' tensor parallelism. A step is one token."""

import json

import torch
import workload
from llama import random_llama
from transformers import AutoModelForCausalLM, DistributedConfig
from transformers.generation import BaseStreamer

parser = workload.flag_parser()
parser.add_argument("--model", help="its folder (default: a small one with random weights)")
parser.add_argument("--plan", type=json.loads, default='"auto"', help="as JSON")
flags = parser.parse_args()
clock = workload.Clock()


class Tick(BaseStreamer):
    def put(self, value):
        clock.tick()

    def end(self):
        pass


if flags.model is None:
    flags.model = f"llama{workload.RANK}"
    random_llama(flags.width).save_pretrained(flags.model)
model = AutoModelForCausalLM.from_pretrained(
    flags.model, dtype=torch.float32, distributed_config=DistributedConfig(tp_plan=flags.plan)
)
output = model.generate(
    torch.arange(100, 108).unsqueeze(0),
    do_sample=False,
    min_new_tokens=flags.steps,
    max_new_tokens=flags.steps,
    output_logits=True,
    return_dict_in_generate=True,
    streamer=Tick(),
)
workload.report({"tokens": output.sequences, "logits": output.logits[-1]}, clock)
