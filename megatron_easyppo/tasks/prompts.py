"""Problems as the token ids that the model is shown, and the order in which training meets them."""

import hashlib
import json
import logging
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from megatron_easyppo.config import Config, data_file
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.data import Problem, read_problems, where
from megatron_easyppo.tasks.math_answers import reference_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    id: str
    tokens: list[int]
    problem: Problem


class Prompts:
    """A run's training and evaluation prompts, read and checked once."""

    def __init__(
        self, config: Config, tokenizer: PreTrainedTokenizerBase, vocab_size: int, context_tokens: int
    ) -> None:
        self._config, self._tokenizer, self._vocab_size = config, tokenizer, vocab_size
        self.train = [prompt for prompts in self._read_files(config.data.train).values() for prompt in prompts]
        self.eval = self._read_files(config.data.eval) if config.eval.every else {}

        longest = max(len(prompt.tokens) for prompts in [self.train, *self.eval.values()] for prompt in prompts)
        if longest + config.rollout.max_response_tokens > context_tokens:
            raise UserError(
                f"the longest prompt ({longest} tokens) and rollout.max_response_tokens "
                f"({config.rollout.max_response_tokens}) exceed the model's max_position_embeddings ({context_tokens})"
            )

    def training_slice(self, position: int, count: int) -> list[Prompt]:
        """Training is an endless series of shuffled epochs, so one number is the whole data position."""
        places = (divmod(index, len(self.train)) for index in range(position, position + count))
        return [self.train[_shuffled(len(self.train), self._config.run.seed, epoch)[at]] for epoch, at in places]

    def training_summary(self) -> dict[str, Any]:
        """Changes with the problems, but not with their files' names or a chat template that writes the date."""
        prompts, answers = hashlib.sha256(), hashlib.sha256()
        for prompt in self.train:
            prompts.update(json.dumps(prompt.problem.prompt, sort_keys=True, default=str).encode())
            answers.update(json.dumps(prompt.problem.answer, sort_keys=True, default=str).encode() + b",")
        return {"count": len(self.train), "prompts": prompts.hexdigest()[:16], "answers": answers.hexdigest()[:16]}

    def _read_files(self, entries: list[str]) -> dict[str, list[Prompt]]:
        """By the file's stem, which gains its folder's name where two are alike."""
        paths = [data_file(entry) for entry in entries]
        stems = Counter(path.stem for path in paths)
        names = [path.stem if stems[path.stem] == 1 else f"{path.parent.name}_{path.stem}" for path in paths]
        if repeated := [str(path) for path, name in zip(paths, names, strict=True) if names.count(name) > 1]:
            raise UserError(f"these data files have the same name, so results would be mixed: {', '.join(repeated)}")
        return {name: self._read_file(name, path) for name, path in zip(names, paths, strict=True)}

    def _read_file(self, name: str, path: Path) -> list[Prompt]:
        limit, builtin_reward = self._config.data.max_prompt_tokens, self._config.task.reward is None
        prompts, overlong = [], 0
        for problem in read_problems(path, self._config.data, require_answer=builtin_reward):
            try:
                tokens = self._encode(problem)
                if builtin_reward:
                    reference_text(problem.answer)
            except Exception as error:  # a chat template can raise anything
                raise UserError(f"{where(path, problem.number)}: {error}") from None
            if len(tokens) > limit:
                overlong += 1
            else:
                prompts.append(Prompt(f"{name}:{problem.number}", tokens, problem))
        too_long = f"longer than data.max_prompt_tokens ({limit})"
        if not prompts:
            raise UserError(f"{path}: all {overlong} prompts are {too_long}" if overlong else f"{path} has no rows")
        if overlong:
            log.warning("%s: left out %d of %d prompts, %s", path, overlong, overlong + len(prompts), too_long)
        return prompts

    def _encode(self, problem: Problem) -> list[int]:
        tokenizer, prompt = self._tokenizer, problem.prompt
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            tokens = tokenizer.encode(text, add_special_tokens=False)  # a template writes its own BOS token
        elif isinstance(prompt, str):
            tokens = tokenizer.encode(prompt)
        else:
            raise ValueError("the prompt is a list of messages, but the model's tokenizer has no chat template")
        if not tokens:
            raise ValueError("the prompt has no tokens")
        if max(tokens) >= self._vocab_size:
            raise ValueError(f"the prompt holds token {max(tokens)}, but the model has only {self._vocab_size}")
        return tokens


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    # The legacy generator is the one whose stream numpy promises never to change.
    return np.random.RandomState([seed, epoch]).permutation(size)
