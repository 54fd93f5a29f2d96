"""Trains Megatron's GPT model with one pipeline stage per rank, and ucc_rs between the stages.

Run it with: torchrun --standalone --nproc-per-node 2 examples/megatron_pipeline.py

It needs megatron-core. With no GPU it runs on the CPU, and Gloo takes the place of NCCL.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

import ucc_rs

VOCABULARY, LENGTH, BATCH, MICROBATCHES = 32, 16, 4, 4


def main() -> None:
    ucc_rs.megatron.enable()  # From here on, the backend "ucc" is ucc_rs.

    has_gpu = torch.cuda.is_available()
    if has_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend="nccl" if has_gpu else "gloo")
    stages = dist.get_world_size()
    parallel_state.initialize_model_parallel(
        pipeline_model_parallel_size=stages,
        pipeline_model_parallel_comm_backend="ucc",  # Every other group keeps the world's backend.
    )
    torch.manual_seed(0)
    if has_gpu:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    else:
        keep_megatron_on_the_cpu()

    train(stages)

    if parallel_state.is_pipeline_last_stage():
        pipeline = parallel_state.get_pipeline_model_parallel_group()
        description = ucc_rs.describe(pipeline)
        for route, traffic in (description["devices"] or description)["routes"].items():
            print(f"route {route}: {traffic['calls']} calls, {traffic['bytes']} bytes")
    dist.barrier()
    dist.destroy_process_group()


def train(stages: int) -> None:
    config = TransformerConfig(
        num_layers=stages,
        hidden_size=64,
        num_attention_heads=4,
        use_cpu_initialization=True,
        pipeline_model_parallel_size=stages,
        pipeline_dtype=torch.float32,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size=VOCABULARY,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    ).to(torch.cuda.current_device())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    texts = counting_texts()

    for step in range(1, 21):
        optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=texts,
            model=model,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        optimizer.step()
        if parallel_state.is_pipeline_last_stage() and step % 4 == 0:
            print(f"step {step:2}: loss {sum(losses) / len(losses):.4f}")


def counting_texts() -> Iterator[torch.Tensor]:
    """Texts that count up from a random token. Every stage draws the same ones."""
    generator = torch.Generator().manual_seed(0)
    while True:
        starts = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
        yield (starts + torch.arange(LENGTH + 1)) % VOCABULARY


def forward(
    texts: Iterator[torch.Tensor], model: torch.nn.Module
) -> tuple[torch.Tensor, Callable[[torch.Tensor], tuple[torch.Tensor, float]]]:
    device = torch.cuda.current_device()
    text = next(texts).to(device)
    positions = torch.arange(LENGTH, device=device).expand(BATCH, LENGTH)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
    output = model(text[:, :-1], positions, future, labels=text[:, 1:])
    return output, lambda losses: (losses.mean(), losses.mean().item())


def keep_megatron_on_the_cpu() -> None:
    """Answers the few calls that Megatron makes to CUDA. A job on GPUs needs none of this."""
    zeros = torch.zeros

    def zeros_on_the_cpu(*size: Any, device: object = None, **options: Any) -> Any:
        return zeros(*size, **options)

    mock.patch("torch.zeros", zeros_on_the_cpu).start()
    mock.patch("torch.cuda.current_device", lambda: "cpu").start()
    mock.patch("torch.cuda.synchronize", lambda: None).start()
    mock.patch("torch.cuda.is_current_stream_capturing", lambda: False).start()
    tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)
    torch.compiler.set_stance("force_eager")


if __name__ == "__main__":
    main()
