"""The server's Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ovspec.pipelines.results import Result
from ovspec.serve.models import Catalog, ChatModel, ServedModel


class Metrics:
    def __init__(self, catalog: Catalog, pending: Callable[[], int]) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"ovspec_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, value: Callable[[], float]) -> None:
            Gauge(f"ovspec_{name}", text, registry=registry).set_function(value)

        self._requests = counter("requests", "Answers that ended", "finish_reason")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens")
        self._cached_tokens = counter("cached_prompt_tokens", "Prompt tokens that needed no prefill")
        self._generated = counter("generated_tokens", "Tokens in answers")
        self._passes = counter("target_passes", "Passes of the target for each answer, without prefill")
        self._drafted = counter("drafted_tokens", "Drafts that were verified")
        self._accepted = counter("accepted_tokens", "Drafts that were accepted")
        self._by_depth = counter("accepted_tokens_by_depth", "Accepted drafts by their depth", "depth")
        self._retrieval_tokens = counter("retrieval_tokens", "Tokens that were embedded or reranked")
        self._first_token = Histogram("ovspec_first_token_seconds", "From arrival to first token", registry=registry)
        self._totals = [0, 0]
        gauge("acceptance_rate", "Accepted over verified drafts", lambda: self._totals[0] / max(self._totals[1], 1))
        gauge("requests_pending", "Answers that are running or waiting", pending)
        gauge("kv_blocks_in_use", "Blocks of the paged caches that requests hold", lambda: _blocks_in_use(catalog))
        self._evictions = counter("model_evictions", "Models that were unloaded to make room")
        self._loaded = Gauge("ovspec_model_loaded", "1 while a model is in memory", ["model"], registry=registry)
        for model in catalog.models:
            self._watch(model)

    def _watch(self, model: ServedModel) -> None:
        self._loaded.labels(model.name).set_function(lambda: model.is_loaded)

    def record_eviction(self) -> None:
        self._evictions.inc()

    def record_retrieval(self, num_tokens: int) -> None:
        self._retrieval_tokens.inc(num_tokens)

    def record(self, result: Result | None) -> None:
        self._requests.labels(result.finish_reason if result else "error").inc()
        if result is None:
            return
        stats = result.stats
        self._prompt_tokens.inc(result.prompt_tokens)
        self._cached_tokens.inc(stats.cached_prompt_tokens)
        self._generated.inc(len(result.token_ids))
        self._passes.inc(stats.target_passes)
        self._drafted.inc(stats.drafted)
        self._accepted.inc(stats.accepted)
        self._totals = [self._totals[0] + stats.accepted, self._totals[1] + stats.drafted]
        for depth, count in enumerate(stats.accepted_by_depth, 1):
            self._by_depth.labels(depth).inc(count)
        if stats.ttft_ms:
            self._first_token.observe(stats.ttft_ms / 1000)

    def render(self) -> bytes:
        return generate_latest(self._registry)


def _blocks_in_use(catalog: Catalog) -> int:
    engines = [model.engine for model in catalog.models if isinstance(model, ChatModel)]
    return sum(engine.blocks_in_use for engine in engines if engine)
