"""Drives a server with OpenAI's own client, which checks each response against its types.

tests/system/cli/serve/answers.rs starts it, and passes its URL, a prompt, and the six words that follow.
"""

import sys

import openai

URL, PROMPT, ANSWER = sys.argv[1:]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 6, "extra_body": {"ignore_eos": True}}
MESSAGES = [{"role": "system", "content": "w4"}, {"role": "user", "content": "w5 w6"}]
client = openai.OpenAI(base_url=URL, api_key="secret", max_retries=0, _strict_response_validation=True)
# The client's type for a chunk of a completion forbids the null `finish_reason` that OpenAI itself streams.
lenient = openai.OpenAI(base_url=URL, api_key="secret", max_retries=0)


def refusal(
    kind: type[openai.APIStatusError], asker: openai.OpenAI, **fields: object
) -> openai.APIStatusError:
    try:
        asker.chat.completions.create(**GREEDY | {"messages": MESSAGES} | fields)
    except kind as error:
        return error
    raise AssertionError(f"{fields} was accepted")


assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]

whole = client.completions.create(prompt=PROMPT, logprobs=2, **GREEDY)
choice, logprobs = whole.choices[0], whole.choices[0].logprobs
assert (choice.text, choice.finish_reason, "".join(logprobs.tokens)) == (ANSWER, "length", ANSWER)
assert whole.usage.total_tokens == len(PROMPT.split()) + 6
assert logprobs.token_logprobs == [max(top.values()) for top in logprobs.top_logprobs]
assert logprobs.text_offset == [len("".join(logprobs.tokens[:place])) for place in range(6)]
chunks = lenient.completions.create(prompt=PROMPT, stream=True, **GREEDY)
assert "".join(chunk.choices[0].text for chunk in chunks) == ANSWER

chat = client.chat.completions.create(messages=MESSAGES, logprobs=True, top_logprobs=3, n=2, **GREEDY)
message, tokens = chat.choices[1].message, chat.choices[1].logprobs.content
assert message.role == "assistant" and chat.usage.completion_tokens == 12
assert b"".join(bytes(token.bytes) for token in tokens).decode().strip() == message.content
assert all(len(token.top_logprobs) == 3 and token.top_logprobs[0].token == token.token for token in tokens)
options = {"logprobs": True, "stream_options": {"include_usage": True}}
with client.chat.completions.stream(messages=MESSAGES, **options, **GREEDY) as stream:
    stream.until_done()
    joined = stream.current_completion_snapshot
assert (joined.choices[0].message.content, joined.usage.completion_tokens) == (message.content, 6)
assert [token.token for token in joined.choices[0].logprobs.content] == [token.token for token in tokens]
again = [*MESSAGES, message, {"role": "user", "content": "w7"}]
assert (
    client.chat.completions.create(messages=again, **GREEDY).usage.prompt_tokens
    == chat.usage.prompt_tokens + 9
)

tools = [{"type": "function", "function": {"name": "add"}}]
assert refusal(openai.BadRequestError, client, tools=tools).param == "tools"
assert refusal(openai.BadRequestError, client, max_tokens=10**6).code == "context_length_exceeded"
assert refusal(openai.NotFoundError, client, model="other").code == "model_not_found"
assert refusal(openai.AuthenticationError, client.with_options(api_key="wrong")).code == "invalid_api_key"
print("passed")
