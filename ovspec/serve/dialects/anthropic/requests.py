"""Reads a body of the Messages API: its tools, its thinking and its limits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ovspec.chat.thoughts import Phase
from ovspec.sampling.options import LogitProcessor
from ovspec.serve.constraints import take_constraint
from ovspec.serve.decoding import effort_switch, take_chat_options, take_sampling
from ovspec.serve.dialects.anthropic.answers import NO_THREADS, MessageWriter, Thoughts
from ovspec.serve.dialects.anthropic.conversation import take_conversation
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields, member, objects
from ovspec.serve.interface import Generation, Incoming, Json
from ovspec.serve.models import ChatModel
from ovspec.text.tokenizer import Tokenizer
from ovspec.utils.validation import check_choice, check_integer

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_THINKING_TYPES = ("enabled", "adaptive", "between_tools", "disabled")
_CERTAIN = 1e4  # a lead in logits that no temperature or noise makes up


def read_message(incoming: Incoming) -> Generation:
    fields = incoming.fields
    model = incoming.chat_model()
    thinking = fields.take("thinking", kind=dict, default={"type": "disabled"})
    output = fields.take("output_config", kind=dict, default={})
    messages, options = _take_prompt(fields, model, thinking, output)
    options |= take_sampling(fields, least_length=0)
    options |= take_constraint(fields, fields.take("output_format", default=output.get("format")))

    # Clients must give one, so they give what Anthropic's models could write.
    most_tokens = options.pop("max_new_tokens") if options.get("max_new_tokens") else None
    budget = thinking.get("budget_tokens")
    check_integer("budget_tokens", budget, 1)
    if budget and model.tokenizer.thought_markers:
        options["logit_processors"] = [_thought_limit(model.tokenizer, budget)]
    elif budget:
        fields.ignore("thinking.budget_tokens")

    thoughts = Thoughts.SEALED if thinking.get("display") == "omitted" else Thoughts.SHOWN
    writer = MessageWriter(model.name, Thoughts.DROPPED if thinking["type"] == "disabled" else thoughts, most_tokens)
    stream = fields.take("stream", kind=bool, default=False)
    user = member(fields.take("metadata", kind=dict, default={}), "user_id", str, "")
    return Generation(model, [messages], options, writer, stream, most_tokens=most_tokens, user=user)


def count_tokens(incoming: Incoming) -> Json:
    fields = incoming.fields
    model = incoming.chat_model()
    thinking = fields.take("thinking", kind=dict, default={"type": "disabled"})
    messages, options = _take_prompt(fields, model, thinking, fields.take("output_config", kind=dict, default={}))
    fields.finish()
    return {"input_tokens": len(model.encode_to_count(messages, model.parse(options)))}


def _take_prompt(fields: Fields, model: ChatModel, thinking: Json, output: Json) -> tuple[list[Json], Json]:
    """The messages, and the options that change how they are encoded."""
    if fields.take("thread"):
        raise ApiError(400, "This server keeps no threads. Send the whole conversation.", "thread", NO_THREADS)
    messages = take_conversation(fields)
    options = _take_tools(fields)
    last = messages[-1]
    if last["role"] == "assistant" and "tool_calls" not in last:  # the start of the answer
        if last["content"]:
            options["continue_final_message"] = True
        elif len(messages) > 1:
            messages.pop()

    check_choice("thinking.type", member(thinking, "type", str), _THINKING_TYPES)
    switches = effort_switch(output.get("effort"), model)
    if output.get("effort") and not switches:
        fields.ignore("output_config.effort")
    if "enable_thinking" in model.template_switches:
        switches["enable_thinking"] = thinking["type"] != "disabled"
    options |= take_chat_options(fields, model)
    return messages, options | {"chat_template_kwargs": switches | options["chat_template_kwargs"]}


def _take_tools(fields: Fields) -> Json:
    tools = []
    for tool in objects(fields.take("tools", default=[]), "tools"):
        if tool.get("type") in (None, "custom"):
            tools.append(tool | {"type": "function"})
        else:
            fields.leave_out_tool(tool["type"])
    choice = fields.take("tool_choice", kind=dict, default={"type": "auto"})
    mode = member(choice, "type", str)
    if mode not in (*_TOOL_CHOICES, "tool"):
        raise ApiError(400, "The type of tool_choice must be auto, any, tool or none.", "tool_choice")
    return {
        "tools": tools,
        "tool_choice": _TOOL_CHOICES.get(mode) or {"type": "function", "name": member(choice, "name", str)},
        "parallel_tool_calls": not member(choice, "disable_parallel_tool_use", bool, False),
    }


def _thought_limit(tokenizer: Tokenizer, budget: int) -> LogitProcessor:
    """Ends a thought after `budget` tokens. It bans nothing, so a grammar can first finish a call that has begun."""
    markers: Any = tokenizer.thought_markers

    def end_thought(tokens: Sequence[int], logits: np.ndarray) -> np.ndarray:
        recent = tokens[-budget:]
        if (
            markers.start not in recent
            and markers.end not in recent
            and tokenizer.phase_after(tokens) is Phase.THINKING
        ):
            logits[markers.end] = logits.max() + _CERTAIN
        return logits

    return end_thought
