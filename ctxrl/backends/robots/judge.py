"""A VLM that labels a real robot's episodes."""

import json

from ctxrl.backends.robots.pictures import before_and_after
from ctxrl.backends.vlms.chat import ChatModel, Question, insist
from ctxrl.backends.vlms.replies import clean_verdict
from ctxrl.core.episode import Episode, EpisodeStore, Label

ROLE = "You check the work of a robot arm, strictly. Answer with one JSON object and nothing else."
KEY = "success"


class VlmJudge:
    def __init__(self, model: ChatModel) -> None:
        self._model = model

    def label(self, episode: Episode, store: EpisodeStore, just_ended: bool) -> Label:
        # The goal, and not the prompt that was sent: a rewording must not move the target.
        text = (
            f"The goal is {json.dumps(episode.summary.original_prompt)}.\n"
            "Each row of the picture is one camera: the scene before the attempt on the left, and after "
            "it on the right. Was the goal reached?\n"
            f'Put true or false in a JSON object, under the key "{KEY}".'
        )
        question = Question(ROLE, text, [before_and_after(episode)], KEY, {"type": "boolean"}, 0)
        reached = insist(self._model, question, clean_verdict)
        return Label("success" if reached else "failure", "model", self._model.name)
