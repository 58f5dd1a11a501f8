"""Makes the two records of a chosen and a rejected answer. Their prompt may be in both."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from paceline.base.values import Json
from paceline.config.data import SourceConfig
from paceline.data.text.conversation import BadConversation, holds_messages, message_list
from paceline.data.text.pairs import pair_record

QUESTION_COLUMNS = ("question", "instruction", "query")
_NO_PROMPT = "its answers start with no common prompt; name the column that has it in prompt_column"


def preference_records(row: Json, source: SourceConfig, *, has_template: bool) -> list[dict[str, str]]:
    sides = [str(source.chosen_column), str(source.rejected_column)]
    answers, prompt_column = [row[side] for side in sides], source.prompt_column or "prompt"
    beside = {name: cell for name, cell in row.items() if name not in sides}
    if all(map(holds_messages, answers)):
        turns = [message_list(row[side], side) for side in sides]
        shared = _common_start(turns[0][:-1], turns[1][:-1])
        if shared and shared[0].get("role", shared[0].get("from")) not in ("assistant", "gpt"):
            beside[prompt_column], answers = shared, [each[len(shared) :] for each in turns]
    elif prompt_column not in beside and all(isinstance(each, str) for each in answers):
        for name in QUESTION_COLUMNS:
            if beside.get(name) and str(beside[name]).strip() not in answers[0]:
                raise BadConversation(
                    f"its column {name!r} may be its prompt; if so, name it in prompt_column"
                )
        common = "".join(_common_start(*answers))
        common = re.sub(r"\s*\S*\Z", "", common)  # Up to the word at which they part.
        if common:
            beside[prompt_column], answers, has_template = (
                common,
                [each[len(common) :] for each in answers],
                False,
            )
    if prompt_column not in beside:
        raise BadConversation(_NO_PROMPT)
    return [
        pair_record(
            beside | {side: answer},
            source.model_copy(update={"prompt_column": prompt_column, "completion_column": side}),
            has_template=has_template,
        )
        for side, answer in zip(sides, answers, strict=True)
    ]


def _common_start(one: Sequence[Any], other: Sequence[Any]) -> list[Any]:
    return [each for each, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
