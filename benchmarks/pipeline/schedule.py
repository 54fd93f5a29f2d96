"""The shape of a step, and the time that Megatron's interleaved schedule gives it on paper."""

from dataclasses import dataclass

# Whether it is a backward pass, the chunk's place in the whole model, and the microbatch.
_Pass = tuple[bool, int, int]


@dataclass(frozen=True)
class Shape:
    stages: int
    chunks: int
    """Of the model, on each stage."""
    microbatches: int
    forward_ms: int
    """Of one chunk on one microbatch."""
    activation_bytes: int
    has_host_per_stage: bool = False

    @property
    def backward_ms(self) -> int:
        return 2 * self.forward_ms

    @property
    def ideal_ms(self) -> int:
        """With transfers that take no time: a stage's own passes, and the pipeline's bubble."""
        rounds = self.microbatches * self.chunks + self.stages - 1
        return rounds * (self.forward_ms + self.backward_ms)

    def floor_ms(self, transfer_ms: float) -> float:
        """The least that any backend needs: a transfer delays only the pass that reads it."""
        queues = [self._passes(stage) for stage in range(self.stages)]
        clocks = [0.0] * self.stages
        ends: dict[_Pass, float] = {}
        while any(queues):
            for stage, queue in enumerate(queues):
                while queue:
                    is_backward, place, microbatch = queue[0]
                    source = place + 1 if is_backward else place - 1
                    if 0 <= source < self.stages * self.chunks:
                        if (sent := ends.get((is_backward, source, microbatch))) is None:
                            break
                        clocks[stage] = max(clocks[stage], sent + transfer_ms)
                    clocks[stage] += self.backward_ms if is_backward else self.forward_ms
                    ends[queue.pop(0)] = clocks[stage]
        return max(clocks)

    def _passes(self, stage: int) -> list[_Pass]:
        """In Megatron's order: a warm-up of forward passes, then one of each kind in turn."""
        order = [
            (chunk, first + offset)
            for first in range(0, self.microbatches, self.stages)
            for chunk in range(self.chunks)
            for offset in range(self.stages)
        ]
        places = range(stage, self.stages * self.chunks, self.stages)
        forward = [(False, places[chunk], microbatch) for chunk, microbatch in order]
        backward = [(True, places[-1 - chunk], microbatch) for chunk, microbatch in order]
        warm_up = 2 * (self.stages - stage - 1) + (self.chunks - 1) * self.stages
        steady = list(zip(forward[warm_up:], backward, strict=False))
        alternating = [each for pair in steady for each in pair]
        return forward[:warm_up] + alternating + backward[len(steady) :]
