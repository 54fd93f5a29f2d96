"""A training step of Megatron's own GPT model under its own schedules, on the CPU."""

import functools
import warnings
import zlib
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

LAYERS, HIDDEN, VOCABULARY, BATCH, MICROBATCHES = 8, 128, 32, 8, 8
# In float32, 16 tokens make the longest message that is sent before its receive is posted. So a
# fixed length always has to wait for the peer, and the variable ones fall on both sides.
FIXED_LENGTH = 20
VARIABLE_LENGTHS = (20, 3, 17, 1, 16, 24, 9, 18)


@dataclass(frozen=True)
class Schedule:
    chunks: int = 1
    """How many parts of the model each stage holds. More than one is the interleaved schedule."""
    p2p: str = "batched"
    variable_lengths: bool = False
    dtype: torch.dtype = torch.float32

    def __str__(self):
        words = ["interleaved" if self.chunks > 1 else "1f1b", self.p2p]
        words += ["variable"] * self.variable_lengths + ["bf16"] * (self.dtype == torch.bfloat16)
        return "-".join(words)

    @property
    def lengths(self):
        return VARIABLE_LENGTHS if self.variable_lengths else (FIXED_LENGTH,) * MICROBATCHES


@functools.cache
def megatron():
    """Imports Megatron, and answers its few calls to CUDA for the rest of this process."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.cuda.is_current_stream_capturing = lambda: False
    zeros = torch.zeros
    torch.zeros = lambda *size, device=None, **options: zeros(*size, **options)
    # Compiling kernels would take longer than the tests.
    torch.compiler.set_stance("force_eager")
    torch.backends.mkldnn.enabled = False
    # It warns of each optional GPU library that is missing.
    warnings.filterwarnings("ignore", module="megatron")
    import megatron.core.models.gpt.gpt_layer_specs

    megatron.core.tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)
    return megatron.core


@contextmanager
def pipeline(stages, chunks=1):
    """Has Megatron make its groups, and yields this rank's pipeline group."""
    state = megatron().parallel_state
    state.initialize_model_parallel(
        pipeline_model_parallel_size=stages,
        virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
        pipeline_model_parallel_comm_backend="ucc" if stages > 1 else None,
        create_gloo_process_groups=False,
    )
    yield state.get_pipeline_model_parallel_group()
    dist.barrier()
    state.destroy_model_parallel()


def _config(schedule, stages):
    return megatron().transformer.TransformerConfig(
        num_layers=LAYERS,
        hidden_size=HIDDEN,
        ffn_hidden_size=16,
        num_attention_heads=2,
        kv_channels=8,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        pipeline_dtype=schedule.dtype,
        pipeline_model_parallel_size=stages,
        virtual_pipeline_model_parallel_size=schedule.chunks if schedule.chunks > 1 else None,
        batch_p2p_comm=schedule.p2p == "batched",
        overlap_p2p_comm=schedule.p2p in ("overlapped", "prefetched"),
        overlap_p2p_comm_warmup_flush=schedule.p2p == "prefetched",
        variable_seq_lengths=schedule.variable_lengths,
        # As in Megatron's training scripts: a sent tensor loses its memory at once.
        deallocate_pipeline_outputs=True,
    )


def _parameters(model):
    """By the names that they have in a model of one stage."""
    for name, parameter in model.named_parameters():
        words = name.split(".")
        if words[:2] == ["decoder", "layers"]:
            words[2] = str(model.decoder.layers[int(words[2])].layer_number - 1)
        yield ".".join(words), parameter


def _model(config, chunk):
    gpt, state = megatron().models.gpt, megatron().parallel_state
    groups = megatron().process_groups_config.ProcessGroupCollection.use_mpu_process_groups()
    vp_stage = chunk if config.virtual_pipeline_model_parallel_size else None
    model = gpt.GPTModel(
        config,
        gpt.gpt_layer_specs.get_gpt_layer_local_spec(),
        vocab_size=VOCABULARY,
        max_sequence_length=max(VARIABLE_LENGTHS),
        pre_process=state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
        post_process=state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
        vp_stage=vp_stage,
        pg_collection=groups,
    )
    for name, parameter in _parameters(model):
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        parameter.data.normal_(std=0.3, generator=generator)
    return model.to(config.pipeline_dtype)


def _microbatches(schedule, replica):
    # Each pipeline has its own data, so a message that strays into another one shows.
    generator = torch.Generator().manual_seed(replica)
    for length in schedule.lengths:
        yield torch.randint(VOCABULARY, (BATCH, length + 1), generator=generator)


def _forward(microbatches, model):
    text = next(microbatches)
    length = text.size(1) - 1
    positions = torch.arange(length).expand(BATCH, length)
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    output = model(text[:, :-1], positions, future, labels=text[:, 1:])
    return output, lambda losses: (losses.mean(), losses.mean().item())


def train_step(schedule, replica):
    """This rank's losses, one per microbatch on the last stage, and its gradients by name."""
    core = megatron()
    config = _config(schedule, core.parallel_state.get_pipeline_model_parallel_world_size())
    models = [_model(config, chunk) for chunk in range(schedule.chunks)]
    losses = core.pipeline_parallel.get_forward_backward_func()(
        forward_step_func=_forward,
        data_iterator=[_microbatches(schedule, replica) for _ in models],
        model=models,
        num_microbatches=MICROBATCHES,
        seq_length=FIXED_LENGTH,
        micro_batch_size=BATCH,
    )
    return losses, {name: each.grad for model in models for name, each in _parameters(model)}


@functools.cache
def single_stage(variable_lengths, dtype):
    """What `train_step` gives for each replica with no pipeline. Every rank must ask."""
    schedule = Schedule(variable_lengths=variable_lengths, dtype=dtype)
    with pipeline(stages=1):
        return [train_step(schedule, replica) for replica in range(2)]
