"""An episode runner for a verl job's config and tokenizer."""

from omegaconf import DictConfig
from transformers import PreTrainedTokenizerBase

from ...config import plain
from ...episodes.chat import ChatTokenizer
from ...episodes.runner import EpisodeRunner
from ...loading import load_domain
from ...settings import Settings


def build_runner(
    config: DictConfig, settings: Settings, tokenizer: PreTrainedTokenizerBase
) -> tuple[EpisodeRunner, ChatTokenizer]:
    domain = load_domain(settings, live=True)
    chat = ChatTokenizer(tokenizer, domain, settings.episode, plain(config.data.apply_chat_template_kwargs))
    return EpisodeRunner(domain, chat, settings.episode, config.data.max_response_length), chat
