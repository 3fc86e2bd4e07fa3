"""The routes that need the model, each with the class that reads its requests."""

from outsize.serve.parsed_request import RequestParser
from outsize.serve.protocols.anthropic import AnthropicMessage, TokenCount
from outsize.serve.protocols.chat_completions import ChatCompletion
from outsize.serve.protocols.completions import TextCompletion
from outsize.serve.protocols.metaseq import MetaseqCompletion
from outsize.serve.protocols.responses import ModelResponse

MODEL_ROUTES: dict[str, RequestParser] = {
    # OpenAI's API
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": ModelResponse,
    # Anthropic's API
    "/v1/messages": AnthropicMessage,
    "/v1/messages/count_tokens": TokenCount,
    # metaseq's API
    "/completions": MetaseqCompletion,
    "/engines/{engine:path}/completions": MetaseqCompletion,
    "/v1/engines/{engine:path}/completions": MetaseqCompletion,
    "/v2/engines/{engine:path}/completions": MetaseqCompletion,
}
