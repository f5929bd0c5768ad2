"""Records the logits behind every draft that an engine's head makes."""

import numpy as np
import torch

import support


class DraftSpy:
    def __init__(self, engine, prompt, count, steer=None):
        """`steer(request)` runs before each step."""
        self.calls = []  # the committed tokens, the drafts so far, and the head's logits
        drafter = engine._speculator.model
        guess = drafter._guess

        def spy(chain, rows):
            self.calls.append((list(chain.track.tokens), list(chain.tokens), rows.logits[0].copy()))
            return guess(chain, rows)

        drafter._guess = spy
        try:
            # A bias of zero changes nothing, but makes the head return whole rows.
            request = engine.add_request(prompt, max_new_tokens=count + 4, ignore_eos=True, logit_bias={0: 0.0})
            while not request.is_finished:
                if steer and request.is_decoding:
                    steer(request)
                engine.step()
            self.result = request.result()
        finally:
            del drafter._guess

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
