"""A conversation as marked text: the template, with what it takes to lose nothing on the way in."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from sessions.messages import Frame, Message
from sessions.prompts.forms import message_forms, tool_form
from sessions.prompts.habits import Habits
from sessions.prompts.order import arrange
from sessions.prompts.template import Template
from sessions.prompts.tool_prompt import tool_prompt


@dataclass(frozen=True, slots=True)
class Writer:
    template: Template
    habits: Habits

    def write(self, frame: Frame, messages: Sequence[Message], *, generation_prompt: bool = True) -> str:
        habits = self.habits
        tools = [tool_form(tool, habits) for tool in frame.tools]
        if tools and (habits.call_example or not habits.native_tools):
            messages, tools = _with_instructions(messages, tool_prompt(tools, habits.call_example)), []
        forms = message_forms(arrange(messages, habits), habits)
        return self.template.render(forms, tools, frame.template_kwargs, generation_prompt)


def _with_instructions(messages: Sequence[Message], text: str) -> list[Message]:
    if messages and messages[0].role == "system":
        return [replace(messages[0], content=f"{messages[0].content}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]
