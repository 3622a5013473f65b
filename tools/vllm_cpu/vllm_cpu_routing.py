"""vLLM's runner for these CPUs reports no chosen experts. This one calls vLLM's recorder as its GPU runner does."""

from typing import Any

from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker.cpu import standalone_model_runner
from vllm.v1.worker.cpu_worker import CPUWorker


class RoutingRunner(standalone_model_runner.StandaloneCPUModelRunner):
    def initialize_kv_cache(self, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)
        self.recorder = get_aux_output_connector(vllm_config=self.vllm_config, model=self.model)
        self.recorder.initialize_output_storage(kv_cache_config)

    def update_requests(self, scheduler_output: Any) -> None:
        super().update_requests(scheduler_output)
        self.recorder.begin_step(scheduler_output.aux_output_connector_metadata)

    def sample(self, hidden_states: Any, input_batch: Any, grammar_output: Any) -> Any:
        output, sampled, rejected = super().sample(hidden_states, input_batch, grammar_output)
        self.recorded = None
        if pending := self.recorder.prepare_output(input_batch):
            pending.enqueue_cpu_copy(sampled.numpy(), rejected.numpy())
            self.recorded = pending.process_output()
        return output, sampled, rejected

    def sample_tokens(self, grammar_output: Any) -> Any:
        if output := super().sample_tokens(grammar_output):
            output.aux_output_connector_output = self.recorded
        return output


class Worker(CPUWorker):
    def init_device(self) -> None:
        standalone_model_runner.StandaloneCPUModelRunner = RoutingRunner
        super().init_device()
