"""Looks inside the engine: at the logits behind a head's drafts, and at what a device would compile."""

from types import SimpleNamespace

import numpy as np
import torch

import support
from ovspec.backends.base import ModelSpec
from ovspec.backends.graphs import Graphs
from ovspec.backends.options import BackendOptions
from ovspec.backends.registry import choose_backend
from ovspec.bundles.bundle import Bundle


class DraftSpy:
    def __init__(self, engine, prompt, count, steer=None, logit_bias=None):
        """`steer(request)` runs before each step."""
        self.calls = []  # the committed tokens, the drafts down to a node, and the head's logits there
        self.widest_level = 0
        drafter = engine._core.speculator.drafters[-1]
        read_guesses = drafter._read_guesses

        def spy(draft, node, output, row):
            self.calls.append((list(draft.sequence.tokens), draft.tokens_to(node), output.logits[row].copy()))
            self.widest_level = max(self.widest_level, row + 1)
            return read_guesses(draft, node, output, row)

        drafter._read_guesses = spy
        try:
            # A bias of zero changes nothing, but makes the head return whole rows.
            bias = logit_bias or {0: 0.0}
            request = engine.add_request(prompt, max_new_tokens=count + 4, ignore_eos=True, logit_bias=bias)
            while not request.is_finished:
                if steer and request.is_decoding:
                    steer(request)
                engine.step()
            self.result = request.result()
        finally:
            del drafter._read_guesses

    def largest_error(self, model, tensors, taps, **flags):
        table = tensors.get("embed_tokens.weight", model.get_input_embeddings().weight)
        errors = []
        for tokens, drafts, logits in self.calls:
            features = self._features(model, tokens, taps)
            wanted = support.reference_head(tensors, table[tokens[1:] + drafts], features, len(tokens) - 1, **flags)
            errors.append(np.abs(logits - wanted).max())
        assert any(drafts for _, drafts, _ in self.calls)
        return max(errors)

    @staticmethod
    def _features(model, tokens, taps):
        # transformers reports the last layer's output only after the final norm.
        before_norm = []
        hook = model.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0][0]))
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        hook.remove()
        return torch.cat([[*(state[0] for state in states[:-1]), *before_norm][tap] for tap in taps], -1)


def backend_for(bundle, device, target=None, **options):
    """With no check that the device is there."""
    bundle = Bundle.open(bundle)
    run = BackendOptions(device=device.name, **options)
    return choose_backend(ModelSpec(bundle, run, device, 4096, 7, True, bundle.draft is not None, target=target))


def prepared(bundle, device, *, is_draft=False):
    """The graph and the properties that a device would be given."""
    backend = backend_for(bundle, device)
    spec = backend.spec
    wired = Graphs(spec.bundle, uses_draft=spec.uses_draft, in_fp16=True).wired
    if is_draft:
        backend = backend_for(bundle, device, backend)
    model = wired.draft if is_draft else wired.target
    backend.transform(model, with_trees=True)
    return SimpleNamespace(model=model, properties=backend.properties(model), backend=backend)
